"""For ZYGOTE_PRELOAD: spares the workers of a forked daemon what they would import by themselves.

A daemon that is started with EXEC gets none of this, and each environment has a test with one.
"""

import sys
from importlib import import_module

if "vllm" in sys.modules:
    if "vllm_ascend" in sys.modules:
        import_module("vllm_ascend.worker.worker")
    # To inspect a model's class, each rank would otherwise import all of vLLM in a subprocess.
    registry = import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda inspect: inspect()
