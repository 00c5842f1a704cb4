"""Takes vLLM's worker through its start, as vLLM's executor and engine core would."""

import gc
import tempfile
import threading
from typing import Any

import psutil
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerWrapperBase

from stepring.v1.executor_pb2 import KvInfo
from stepring.v1.worker_pb2 import Spec
from workers import memory, sampling
from workers.backends.base import Placement
from workers.backends.vllm import options
from workers.backends.vllm.blocks import RESERVED, Blocks
from workers.backends.vllm.cache import Cache, refuse_unpaged
from workers.errors import ConfigError, OutOfMemoryError

CPU_MEMORY_FRACTION = 0.9
# vLLM zeroes its cache, so on the cpu all of it is resident from the start.
CPU_DEFAULT_KV_BYTES = 2 << 30


class Host:
    def __init__(self, spec: Spec, placement: Placement) -> None:
        """Joins the other ranks and loads the weights."""
        if current_platform.device_type != spec.device:
            raise ConfigError(
                f"vLLM chose the platform {current_platform.device_type or 'none'}, not "
                f"{spec.device}: install a vLLM for {spec.device}, and check VLLM_PLUGINS"
            )
        self._spec = spec
        self._placement = placement
        self._config = EngineArgs(**options.engine_args(spec)).create_engine_config()
        refuse_unpaged(self._config.model_config)
        self._host_bytes_before = memory.available_host_bytes()
        self._resident_before = psutil.Process().memory_info().rss

        self.worker = WorkerWrapperBase(rpc_rank=0, global_rank=placement.rank)
        self.worker.init_worker([self._worker_args()])
        self.worker.init_device()
        # Only vLLM's executor uses this queue, and a killed worker would leave it in /dev/shm.
        get_tp_group().mq_broadcaster = None
        self.worker.load_model()
        current_platform.update_block_size_for_backend(self._config)
        self._cache = Cache(self._config, self.worker.get_kv_cache_spec())

    def measure(self) -> KvInfo:
        spec, kv = self._spec, self._cache.describe()
        room = self._room_on_cpu() if spec.device == "cpu" else self._room_on_accelerator()
        fit = max(0, room // kv.layout.block_bytes - RESERVED)
        if fit < (spec.kv_blocks or 1):
            remedy = "lower --kv-blocks" if fit else "lower --max-step-tokens or --swap-gib"
            raise OutOfMemoryError(
                f"{fit} KV blocks of {memory.format_bytes(kv.layout.block_bytes)} fit beside the "
                f"weights and activations, and at least {spec.kv_blocks or 1} must: {remedy}, "
                "raise --memory-fraction, or free some memory"
            )
        kv.device_blocks = spec.kv_blocks or fit
        return kv

    def allocate(self, device_blocks: int) -> tuple[Blocks, KvInfo]:
        config = self._cache.configure(device_blocks)
        self.worker.initialize_from_config([config] * self._placement.world_size)
        self.worker.compile_or_warm_up_model()
        blocks, kv = self._cache.blocks(device_blocks), self._cache.describe()
        kv.device_blocks = device_blocks
        kv.layout.block_bytes = blocks.block_bytes
        kv.layout.axes.extend(blocks.axes(kv.layout.kv_heads, kv.layout.head_dim))
        return blocks, kv

    def settle(self) -> None:
        """Spares the steps from parsing environment variables and collecting start-up's objects."""
        envs.enable_envs_cache()
        gc.collect()
        gc.freeze()

    def _worker_args(self) -> dict[str, Any]:
        rank, rendezvous = self._placement.rank, self._spec.rendezvous
        if not rendezvous:
            self._folder = tempfile.TemporaryDirectory(prefix="stepring-")
            rendezvous = f"file://{self._folder.name}/rendezvous"
        if self._spec.device == "cpu":
            # On some CPUs, ranks that agree on what follows the last colon reduce through files in
            # /dev/shm that are named after it. A path is no valid name, and the files outlive a
            # killed worker. Ranks that differ there use gloo, and torch ignores the fragment.
            rendezvous += f"#:{rank}"
        return {
            "vllm_config": self._config,
            # vLLM takes this as the index of the device.
            "local_rank": self._placement.device_id,
            "rank": rank,
            "distributed_init_method": rendezvous,
            "is_driver_worker": rank == 0,
            "shared_worker_lock": threading.Lock(),
        }

    def _room_on_accelerator(self) -> int:
        """vLLM measures a pass of the largest size, with its own sampler."""
        return int(self.worker.determine_available_memory()) - self._sampler_bytes()

    def _room_on_cpu(self) -> int:
        """A pass of the largest size would take minutes here, so activations are estimated."""
        spec, model = self._spec, self._config.model_config
        if not model.enforce_eager:
            self.worker.determine_available_memory()  # where vLLM compiles for the cpu
        hidden = model.get_hidden_size()
        inner = getattr(model.hf_text_config, "intermediate_size", None)
        per_token = 8 * hidden + 3 * (inner if isinstance(inner, int) else 4 * hidden)
        activations = (
            spec.limits.max_step_tokens * per_token
            + self._config.scheduler_config.max_num_seqs * spec.vocab_size
        ) * model.dtype.itemsize
        # One memory holds every worker and its swap space.
        share = self._host_bytes_before // self._placement.local_world_size - spec.swap_bytes
        allowed = int(share * (spec.memory_fraction or CPU_MEMORY_FRACTION))
        loaded = psutil.Process().memory_info().rss - self._resident_before
        room = allowed - loaded - activations - self._sampler_bytes()
        return room if spec.memory_fraction or spec.kv_blocks else min(room, CPU_DEFAULT_KV_BYTES)

    def _sampler_bytes(self) -> int:
        return sampling.scratch_bytes(self._spec.limits.max_step_sequences, self._spec.vocab_size)
