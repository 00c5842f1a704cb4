"""Makes room for the states beside the KV blocks.

vLLM's scheduler takes both from one pool, so vLLM has attention and states share each tensor: it
enlarges a block to a state's size, and pads the one to the other. No block is ever a state here. So
each layer gets a tensor of its own, blocks keep their usual size, and nothing is padded.
"""

from dataclasses import replace

from vllm.config import VllmConfig
from vllm.distributed.utils import get_pp_indices
from vllm.v1 import kv_cache_interface as specs

from stepring.v1.worker_pb2 import Spec
from workers.backends.vllm.blocks import RESERVED
from workers.errors import ConfigError, OutOfMemoryError
from workers.platform.memory import format_bytes

DEFAULT_BLOCK_SIZE = 128
SPARE_STATES = 1  # for a probe, which may come while a scheduler has all the others

Layers = dict[str, specs.KVCacheSpec]


class _TwoPools(specs.KVCacheConfig):  # type: ignore[misc]
    # Workers read it only to fit their graphs and their zeroing of blocks to a shared pool.
    has_mamba_layers = False


class StateLayers:
    def __init__(self, spec: Spec, layers: Layers, block_size: int) -> None:
        """`layers` is what the worker's get_kv_cache_spec returned. A stage may have no state."""
        self._spec = spec
        block_size = block_size or DEFAULT_BLOCK_SIZE
        self.paged: Layers = {}
        self._layers: Layers = {}
        for name, layer in layers.items():
            if isinstance(layer, specs.MambaSpec):
                self._layers[name] = replace(layer, page_size_padded=None)
            else:
                self.paged[name] = replace(layer, block_size=block_size, page_size_padded=None)
        self.names = list(self._layers)
        self._state_bytes: int = sum(each.page_size_bytes for each in self._layers.values())

    def bytes_for(self, states: int) -> int:
        return (RESERVED + states + SPARE_STATES) * self._state_bytes

    def fit(self, room: int, block_bytes: int) -> int:
        """As many as steps can use, in what a fixed KV cache leaves, or else in half the room."""
        spec, limits = self._spec, self._spec.limits
        most = limits.max_step_sequences * (limits.overlapping_steps or 1)
        if blocks := spec.kv_blocks or spec.kv_bytes // block_bytes:
            most, share = min(most, blocks), room - (blocks + RESERVED) * block_bytes
        else:
            share = room // 2
        if not self._layers:
            return most
        if share < (needed := self.bytes_for(1)):
            raise OutOfMemoryError(
                f"{format_bytes(max(0, share))} are left for the states of linear attention, and "
                f"one sequence needs {format_bytes(needed)}: lower --kv-blocks, --kv-gib or "
                "--max-step-tokens, raise --memory-fraction, or free some memory"
            )
        return min(most, (share - self.bytes_for(0)) // self._state_bytes)

    def added_to(self, paged: specs.KVCacheConfig, states: int) -> specs.KVCacheConfig:
        """The states are a second group. vllm-ascend's graphs expect attention to come first."""
        if not self._layers:
            return paged
        slots, blocks = RESERVED + states + SPARE_STATES, paged.num_blocks
        tensors = [
            specs.KVCacheTensor(slots * layer.page_size_bytes, [name])
            for name, layer in self._layers.items()
        ]
        group = specs.KVCacheGroupSpec(self.names, specs.MambaSpec.merge([*self._layers.values()]))
        return _TwoPools(
            # vllm-ascend sizes each tensor by its bytes, and asserts at least this many.
            num_blocks=min(blocks, slots) if self._spec.device == "npu" else blocks,
            kv_cache_tensors=[*paged.kv_cache_tensors, *tensors],
            kv_cache_groups=[*paged.kv_cache_groups, group],
        )


def refuse_stages_without_kv(config: VllmConfig) -> None:
    kinds = config.model_config.hf_text_config.layer_types
    stages = config.parallel_config.pipeline_parallel_size
    for stage in range(stages):
        first, end = get_pp_indices(len(kinds), stage, stages)
        if "full_attention" not in kinds[first:end]:
            raise ConfigError(
                f"with --pp {stages}, stage {stage} would have no layer of full attention, and so "
                "no KV blocks. Lower --pp, or move layers with VLLM_PP_LAYER_PARTITION"
            )
