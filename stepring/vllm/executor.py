"""vLLM's executor interface, answered by a daemon instead of by workers of vLLM's own."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn, TypeAlias

import torch
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput

from stepring.client import Client
from stepring.tls import Tls
from stepring.vllm.adapters import Adapters
from stepring.vllm.fit import Fit
from stepring.vllm.grammars import Grammars
from stepring.vllm.images import Images
from stepring.vllm.lease import Lease
from stepring.vllm.options import check_options
from stepring.vllm.outputs import to_output
from stepring.vllm.scheduler import Driver, extend_scheduler
from stepring.vllm.scheduler_state import SchedulerState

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
        fit = Fit(self.vllm_config, options, client)
        self._lease = Lease(client, options.dp_group, options.wait, fit.vet)
        self._grammars, self._adapters = Grammars(client), Adapters(client)
        self._images = Images(client, options.dp_group)
        info = self._lease.info
        self._blocks = info.kv.device_blocks
        extend_scheduler(self.vllm_config, self._attach)
        # vLLM only counts blocks, so one small layer stands for them all. It is full attention
        # whatever the model, or vLLM would take back the blocks that leave a sliding window.
        self._layer = FullAttentionSpec(
            block_size=info.kv.block_size, num_kv_heads=1, head_size=1, dtype=torch.uint8
        )

    def _attach(self, sched_state: SchedulerState) -> Driver:
        self._driver = Driver(
            self.vllm_config, sched_state, self._lease, self._grammars, self._adapters, self._images
        )
        return self._driver

    def get_kv_cache_specs(self) -> list[dict[str, FullAttentionSpec]]:
        return [{"stepring": self._layer}]

    def determine_available_memory(self) -> list[int]:
        """Room for the daemon's blocks and for vLLM's null block."""
        return [(self._blocks + 1) * self._layer.page_size_bytes]

    def initialize_from_config(self, kv_cache_configs: list[KVCacheConfig]) -> None:
        """The daemon's cache exists already."""

    def execute_model(self, scheduler_output: SchedulerOutput, non_block: bool = False) -> Output:
        batch = self._driver.translate(scheduler_output)
        self._latest = self._lease.submit(batch.messages, functools.partial(to_output, batch))
        return self.sample_tokens(None, non_block)

    def sample_tokens(
        self, grammar_output: GrammarOutput | None, non_block: bool = False
    ) -> Output:
        """The daemon samples as a part of the step."""
        return self._latest if non_block else self._latest.result()

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self._adapters.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self._adapters.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self._adapters.pin(lora_id)

    def list_loras(self) -> set[int]:
        return self._adapters.ids()

    def reset_mm_cache(self) -> None:
        """The daemon keeps images by their content, so none goes stale."""

    def reset_encoder_cache(self) -> None:
        """The daemon empties its own when its weights change."""

    def collective_rpc(self, method: str | Callable[..., Any], *_: Any, **__: Any) -> NoReturn:
        name = getattr(method, "__name__", method)
        raise NotImplementedError(f"stepring's executor does not support the worker call {name}")

    def register_failure_callback(self, callback: Callable[[], None]) -> None:
        self._lease.on_failure(callback)

    def check_health(self) -> None:
        self._lease.check()

    def shutdown(self) -> None:
        self._lease.close()
        self._grammars.close()
        self._images.close()
