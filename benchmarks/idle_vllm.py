"""vLLM's model runner on the timed device: under the vllm backend, and in vLLM's own engine.

The program holds the engine. Its arguments are the model and the engine's options, as JSON.
"""

import asyncio
import gc
import json
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.held import Prompts, serve
from benchmarks.idle_device import Event, TimedModel, record_event
from stepring.v1.executor_pb2 import KvInfo
from workers.backends.vllm import VllmBackend
from workers.sampling import pending

# Its queues spin for a second after their last message, which would slow the next engine.
SPIN_SECONDS = 1.2


def put_on_device(runner: Any) -> None:
    """The runner for the cpu is the one for GPUs without its waits. This puts them back."""
    config = runner.model_config
    model = TimedModel(config.get_hidden_size(), config.dtype)
    runner._model_forward = lambda positions, **inputs: model(len(positions))

    def to_list(tokens: torch.Tensor) -> Any:
        record_event().synchronize()
        return tokens.tolist()

    runner._to_list = to_list
    if runner.use_async_scheduling:
        runner.prepare_inputs_event = Event()


class TimedBackend(VllmBackend):
    def allocate(self, device_blocks: int) -> KvInfo:
        pending.record_event = record_event
        put_on_device(self._worker.wrapper.model_runner)
        return super().allocate(device_blocks)


def configure_as_for_a_gpu() -> None:
    """The cpu's platform turns async scheduling off, and moves the worker out of the core."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.worker.cpu_worker import CPUWorker

    update, warm_up = CpuPlatform.check_and_update_config, CPUWorker.compile_or_warm_up_model

    def update_and_restore(config: Any) -> None:
        update(config)
        config.scheduler_config.async_scheduling = True
        config.parallel_config.distributed_executor_backend = "uni"

    def warm_up_on_device(worker: Any) -> Any:
        runner = worker.model_runner
        if not runner.use_async_scheduling:
            raise RuntimeError("vLLM has not taken to async scheduling")
        put_on_device(runner)
        runner.async_output_copy_stream = SimpleNamespace(wait_stream=lambda stream: None)
        torch.cuda.current_stream, torch.cuda.stream = lambda: None, nullcontext
        torch.Event = Event
        return warm_up(worker)

    CpuPlatform.check_and_update_config = staticmethod(update_and_restore)
    CPUWorker.compile_or_warm_up_model = warm_up_on_device


async def main(fd: str, model: str, options: str) -> None:
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.sampling_params import RequestOutputKind
    from vllm.utils import random_uuid
    from vllm.v1.engine.async_llm import AsyncLLM

    engine = AsyncLLM.from_engine_args(AsyncEngineArgs(model, **json.loads(options)))

    async def complete(prompt: list[int], count: int) -> list[int]:
        sampling = SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, output_kind=RequestOutputKind.DELTA
        )
        outputs = engine.generate({"prompt_token_ids": prompt}, sampling, random_uuid())
        return [token async for output in outputs for token in output.outputs[0].token_ids]

    async def run(prompts: Prompts, count: int) -> tuple[float, list[list[int]]]:
        started = time.perf_counter()
        tokens = await asyncio.gather(*(complete(prompt, count) for prompt in prompts))
        seconds = time.perf_counter() - started
        await asyncio.sleep(SPIN_SECONDS)
        return seconds, tokens

    gc.freeze()
    loop = asyncio.get_running_loop()
    try:
        await asyncio.to_thread(
            serve, fd, lambda *job: asyncio.run_coroutine_threadsafe(run(*job), loop).result()
        )
    finally:
        engine.shutdown()


# The engine's core is spawned, and imports this module under the second name.
if __name__ in ("__main__", "__mp_main__"):
    configure_as_for_a_gpu()
if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
