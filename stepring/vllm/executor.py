"""vLLM's executor interface, answered by a daemon instead of by workers of vLLM's own."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn, TypeAlias

import torch
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput

from stepring.client import Client
from stepring.tls import Tls
from stepring.vllm.failures import extend_scheduler
from stepring.vllm.lease import Lease
from stepring.vllm.options import check_options, fit_to_daemon
from stepring.vllm.steps import Translator

Output: TypeAlias = ModelRunnerOutput | Future[ModelRunnerOutput]


class RemoteExecutor(Executor):  # type: ignore[misc]
    """For `vllm serve MODEL --distributed-executor-backend stepring.vllm.RemoteExecutor`."""

    supported_tasks = ("generate",)

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _init_executor(self) -> None:
        options = check_options(self.vllm_config)
        client = Client(options.target, Tls.from_environ())
        self._lease = Lease(client, options.dp_group, options.wait)
        info = self._lease.info
        try:
            fit_to_daemon(self.vllm_config, info, options)
        except BaseException:
            self._lease.close()
            raise
        self._translator = Translator(info, self.model_config.seed)
        extend_scheduler(self.scheduler_config, self._translator)
        # vLLM only counts blocks, so one small layer stands for them all. It is full attention
        # whatever the model, or vLLM would take back the blocks that leave a sliding window.
        self._layer = FullAttentionSpec(
            block_size=info.kv.block_size, num_kv_heads=1, head_size=1, dtype=torch.uint8
        )

    def get_kv_cache_specs(self) -> list[dict[str, FullAttentionSpec]]:
        return [{"stepring": self._layer}]

    def determine_available_memory(self) -> list[int]:
        """Room for the daemon's blocks and for vLLM's null block."""
        return [(self._lease.info.kv.device_blocks + 1) * self._layer.page_size_bytes]

    def initialize_from_config(self, kv_cache_configs: list[KVCacheConfig]) -> None:
        """The daemon's cache exists already."""

    def execute_model(self, scheduler_output: SchedulerOutput, non_block: bool = False) -> Output:
        batch = self._translator.translate(scheduler_output)
        self._latest = self._lease.submit(batch.messages, batch.output)
        return self.sample_tokens(None, non_block)

    def sample_tokens(
        self, grammar_output: GrammarOutput | None, non_block: bool = False
    ) -> Output:
        """The daemon samples as a part of the step."""
        return self._latest if non_block else self._latest.result()

    def reset_mm_cache(self) -> None:
        """There is none, as multimodal input is refused."""

    def reset_encoder_cache(self) -> None:
        """There is none, as multimodal input is refused."""

    def collective_rpc(self, method: str | Callable[..., Any], *_: Any, **__: Any) -> NoReturn:
        name = getattr(method, "__name__", method)
        raise NotImplementedError(f"stepring's executor does not support the worker call {name}")

    def register_failure_callback(self, callback: Callable[[], None]) -> None:
        self._lease.on_failure(callback)

    def check_health(self) -> None:
        self._lease.check()

    def shutdown(self) -> None:
        self._lease.close()
