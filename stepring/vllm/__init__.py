"""Runs vLLM's scheduler and OpenAI server on a stepring daemon. See docs/schedulers.md."""

import vllm

# Before the imports below, which another release may fail with a less useful message.
if not vllm.__version__.startswith("0.23."):
    raise ImportError(f"stepring.vllm needs vLLM 0.23, and this is vLLM {vllm.__version__}")

from stepring.vllm.executor import RemoteExecutor
from stepring.vllm.frontend import guard_frontend

__all__ = ["RemoteExecutor"]

# Each of vLLM's processes imports its executor's class before it takes a request.
guard_frontend()
