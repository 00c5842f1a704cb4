from .._C._profiler import ProfilerActivity  # noqa: F401
from .experimental_config import ProfilerLevel, _ExperimentalConfig  # noqa: F401
from .profiler import profile, tensorboard_trace_handler  # noqa: F401
