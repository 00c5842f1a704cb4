from . import _distributed_c10d  # noqa: F401


class _NPUTaskGroupHandle:
    pass
