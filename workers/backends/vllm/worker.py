"""Takes vLLM's worker through its start, as vLLM's executor and engine core would."""

import gc
import json
import threading
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import get_dp_group, get_tp_group, get_world_group
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerWrapperBase

from stepring.v1.executor_pb2 import KvInfo
from stepring.v1.worker_pb2 import Spec
from workers import sampling
from workers.backends.vllm import cpu_rope, kv_axes, options, sizing, weights
from workers.backends.vllm.blocks import KvBlocks
from workers.backends.vllm.cache import KvCacheLayout
from workers.backends.vllm.hybrid import cpu as hybrid_cpu
from workers.backends.vllm.hybrid.checks import is_hybrid
from workers.backends.vllm.hybrid.layers import StateLayers
from workers.backends.vllm.hybrid.states import States
from workers.backends.vllm.images import memory as image_memory
from workers.backends.vllm.images.intake import Intake, reading_processor_files
from workers.backends.vllm.kept.cache import KeptCache
from workers.backends.vllm.kept.late_graphs import LateGraphs
from workers.backends.vllm.kept.outline import Outline
from workers.backends.vllm.servable import refuse_unservable
from workers.errors import ConfigError
from workers.kept import KeptMemory
from workers.kept.weights import has_weights
from workers.placement import Placement
from workers.platform import device, memory
from workers.platform.process import calm_gloo_threads
from workers.sequence import most_draws
from workers.store import Store

CPU_MEMORY_FRACTION = 0.9
LEAST_UTILIZATION = 1e-6
CPU_DEFAULT_KV_BYTES = 2 << 30


class VllmWorker:
    late_graphs: LateGraphs | None = None
    images: Intake | None = None
    states: States | None = None  # from `allocate` on

    def __init__(self, spec: Spec, placement: Placement) -> None:
        """Joins the other ranks and loads the weights."""
        if current_platform.device_type != spec.device:
            raise ConfigError(
                f"vLLM chose the platform {current_platform.device_type or 'none'}, not "
                f"{spec.device}: install a vLLM for {spec.device}, and check VLLM_PLUGINS"
            )
        self._spec = spec
        self._placement = placement
        has_states = is_hybrid(json.loads(spec.model_config))
        if has_states and spec.device == "cpu":
            hybrid_cpu.install()
        folder = ExitStack()  # a replacement's copy of the model's files
        self._config, outline = _configure(spec, placement.store, folder)
        # The cpu's platform turns it off, whatever was asked.
        self._config.scheduler_config.async_scheduling = spec.overlap
        refuse_unservable(self._config)
        # Not sooner: the platform has just set variables that a device's allocator reads only once.
        self.device = device.select(spec.device, placement.device_id, placement.local_world_size)
        obstacle = options.obstacle_to_keeping(spec)
        self.memory = kept = KeptMemory(spec, placement.store, self.device, obstacle)
        if kept.facts:  # vLLM would refuse a device that the kept memory fills
            self._config.cache_config.gpu_memory_utilization = LEAST_UTILIZATION
        self._host_bytes_before = memory.available_host_bytes()
        self._resident_before = psutil.Process().memory_info().rss

        self.wrapper = WorkerWrapperBase(rpc_rank=0, global_rank=placement.rank)
        with folder, reading_processor_files(self._config.model_config):
            self._join()
            if spec.limits.max_images:
                measures = spec.device != "cpu" and not kept.facts
                self._config.model_config.multimodal_config.skip_mm_profiling = not measures
                self.images = Intake(spec, self.wrapper.model_runner)
        if spec.device == "cpu":
            cpu_rope.install()
        self.hurries = self._on_all_ranks(kept.may_hurry)
        # Not sooner: the cpu's worker replaces functions that vLLM's layers bind as they load.
        from workers.backends.vllm.kept.weights import VllmWeights

        self.weights = VllmWeights(kept, self._config, outline)
        with self.weights.loading():
            self.wrapper.load_model()
        if not kept.weights.is_shared:
            weights.detach_from_files(self.wrapper.get_model())
            if spec.speculation.lookahead_tokens:
                weights.detach_from_files(self.wrapper.model_runner.drafter.model)
        elif not kept.weights.found:
            outline.keep_in(placement.store)
        current_platform.update_block_size_for_backend(self._config)
        if spec.device == "cpu" and self._config.model_config.enforce_eager:
            # vLLM would still compile a mask for a split embedding, which needs a C++ compiler.
            torch.compiler.set_stance("force_eager")
        if spec.device == "cpu":
            # Without AVX-512, vLLM's expert layers look for the current config in every pass.
            self._always = set_current_vllm_config(self._config)
            self._always.__enter__()
        layers = self.wrapper.get_kv_cache_spec()
        self._hybrid = StateLayers(spec, layers, options.block_size(spec)) if has_states else None
        self._cache = KvCacheLayout(self._config, self._hybrid.paged if self._hybrid else layers)

    def measure(self) -> KvInfo:
        spec, kv, kept = self._spec, self._cache.describe(), self.memory
        if self.hurries and spec.device != "cpu":
            # Where vLLM compiles, or reads that from its cache, and sizes its workspaces.
            with torch.inference_mode():
                self.wrapper.model_runner.profile_run()
        else:
            room = self._room_on_cpu() if spec.device == "cpu" else self._room_on_accelerator()
            room -= image_memory.reserved_bytes(spec, self.wrapper.model_runner)
            if not kept.facts:
                states = self._hybrid.fit(room, kv.layout.block_bytes) if self._hybrid else 0
                room -= self._hybrid.bytes_for(states) if self._hybrid else 0
                blocks = sizing.device_blocks(spec, room, kv.layout.block_bytes)
                kept.remember(blocks=blocks, states=states)
        kept.weights.seal()
        kv.device_blocks, kv.states = kept.facts["blocks"], kept.facts["states"]
        return kv

    def allocate(self, device_blocks: int, states: int) -> tuple[KvBlocks, KvInfo]:
        config, hybrid = self._cache.configure(device_blocks), self._hybrid
        if hybrid:
            config = hybrid.added_to(config, states)
        runner, sizes = self.wrapper.model_runner, [each.size for each in config.kv_cache_tensors]
        kept = KeptCache(self.memory, sizes)
        with kept.allocating(runner) if self.memory.is_on and not hybrid else nullcontext():
            self.wrapper.initialize_from_config([config] * self._placement.world_size)
        blocks, kv = self._cache.blocks(device_blocks), self._cache.describe()
        self.kv_found = kept.found and kept.holds(blocks.parts)
        if hybrid:
            self.states = States(runner, hybrid.names) if hybrid.names else None
            if self.memory.weights.is_shared:
                self.memory.give_up_cache("a fault leaves a hybrid model's states half advanced")
        elif self.memory.is_on and not kept.holds(blocks.parts):
            self.memory.give_up_cache("vLLM makes this model's cache in a way of its own")
        # A capture puts dummy adapters in the place of the loaded ones, and advances states.
        if self.hurries and self._spec.device != "cpu" and not (self._spec.max_loras or hybrid):
            self.late_graphs = LateGraphs(runner, self.memory)
        self.wrapper.compile_or_warm_up_model()
        kv.device_blocks, kv.states = device_blocks, states
        kv.layout.block_bytes = blocks.block_bytes
        kv_axes.describe(kv.layout, self._cache.forms(), self._config)
        kv_axes.locate(kv.layout, self._config)
        return blocks, kv

    def freeze(self) -> None:
        """Spares the steps from parsing environment variables and collecting start-up's objects."""
        envs.enable_envs_cache()
        if not self.hurries:
            gc.collect()
        gc.freeze()

    def any_dp_group_has(self, tokens: int) -> bool:
        """On the host, so that an idle device stays idle. vLLM's pass exchanges the counts."""
        total = torch.tensor([tokens])
        torch.distributed.all_reduce(total, group=get_dp_group().cpu_group)
        return bool(total)

    def _on_all_ranks(self, holds: bool) -> bool:
        flag = torch.tensor([int(not holds)])
        torch.distributed.all_reduce(flag, group=get_world_group().cpu_group)
        return not flag

    def _join(self) -> None:
        parallel = self._config.parallel_config
        group_size = self._spec.tp * parallel.pipeline_parallel_size
        if self._spec.dp == 1:
            # DP groups that are worlds of their own must not compile into the same folder.
            parallel.data_parallel_index = self._placement.local_rank // group_size
        self.wrapper.init_worker([self._worker_args()])
        self.wrapper.init_device()
        calm_gloo_threads()
        # To join, this had to count all DP groups. Elsewhere it is multiplied by their number, and
        # vllm-ascend would choose its expert kernels for a world that is larger than this one.
        parallel.world_size = group_size
        # Only vLLM's executor uses this queue, and a killed worker would leave it in /dev/shm.
        get_tp_group().mq_broadcaster = None

    def _worker_args(self) -> dict[str, Any]:
        rank, rendezvous = self._placement.rank, self._spec.rendezvous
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
            "is_driver_worker": rank % self._spec.tp == 0,
            "shared_worker_lock": threading.Lock(),
        }

    def _room_on_accelerator(self) -> int:
        """vLLM measures a pass of the largest size, with its own sampler."""
        return int(self.wrapper.determine_available_memory()) - self._sampler_bytes()

    def _room_on_cpu(self) -> int:
        """A pass of the largest size would take minutes here, so activations are estimated."""
        spec, model = self._spec, self._config.model_config
        if not model.enforce_eager:
            self.wrapper.determine_available_memory()  # where vLLM compiles for the cpu
        hidden = model.get_hidden_size()
        inner = getattr(model.hf_text_config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * hidden
        # vLLM's LoRA kernels for the cpu copy an adapter's matrix for each token.
        per_token = 8 * hidden + 3 * inner + options.lora_rank(spec) * max(hidden, inner)
        activations = (
            spec.limits.max_step_tokens * per_token
            + self._config.scheduler_config.max_num_seqs * spec.vocab_size
        ) * model.dtype.itemsize
        # One memory holds every worker and its swap space.
        share = self._host_bytes_before // self._placement.local_world_size - spec.swap_bytes
        allowed = int(share * (spec.memory_fraction or CPU_MEMORY_FRACTION))
        loaded = psutil.Process().memory_info().rss - self._resident_before
        room = allowed - loaded - activations - self._sampler_bytes()
        chosen = spec.memory_fraction or spec.kv_blocks or spec.kv_bytes
        return room if chosen else min(room, CPU_DEFAULT_KV_BYTES)

    def _sampler_bytes(self) -> int:
        """With the logits of drafts, which vLLM does not expect if it has no proposer."""
        spec, rows = self._spec, self._spec.limits.max_step_sequences
        logits = (most_draws(spec) - rows) * spec.vocab_size * torch.float32.itemsize
        return sampling.scratch_bytes(rows, spec.vocab_size) + logits


def _configure(spec: Spec, store: Store, files: ExitStack) -> tuple[VllmConfig, Outline]:
    arguments = options.engine_args(spec)
    if not has_weights(store, spec.weights_version):
        config = EngineArgs(**arguments).create_engine_config()
        return config, Outline.of(
            Path(spec.model_dir), weights.safetensors_of(spec), bool(spec.limits.max_images)
        )
    outline = Outline.found_in(store)
    folder = files.enter_context(outline.as_folder(spec.scratch_dir))
    config = EngineArgs(**arguments | {"model": folder}).create_engine_config()
    # vLLM's compile cache goes by the path.
    models = [config.model_config]
    if config.speculative_config and not spec.draft_model_dir:
        models.append(config.speculative_config.draft_model_config)
    for model in models:
        model.model = model.hf_config._name_or_path = outline.model_dir
    return config, outline
