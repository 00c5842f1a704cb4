"""Fits vLLM's description of a model's KV to stepring's: one block table for all layers."""

from torch import Tensor
from vllm.config import ModelConfig, VllmConfig
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs

from stepring.v1.executor_pb2 import KvInfo, KvLayout
from workers.backends.vllm.blocks import RESERVED, KvBlocks
from workers.backends.vllm.hybrid.checks import is_hybrid
from workers.backends.vllm.kv_axes import Form
from workers.errors import ConfigError

# Attention whose blocks are not just those of the sequence's own tokens.
_UNPAGED = (specs.EncoderOnlyAttentionSpec, specs.CrossAttentionSpec, specs.SinkFullAttentionSpec)


def refuse_unpaged(model: ModelConfig) -> None:
    """Those that can be told before the weights are loaded."""
    is_served = is_hybrid({"model_type": model.hf_config.model_type})
    if (model.is_hybrid and not is_served) or model.is_attention_free:
        raise _refusal(
            model, "it keeps Mamba or linear-attention state of another kind than Qwen's"
        )
    if model.is_encoder_decoder:
        raise _refusal(model, "it has an encoder")


class KvCacheLayout:
    def __init__(self, config: VllmConfig, layers: dict[str, specs.KVCacheSpec]) -> None:
        """`layers` is what the worker's get_kv_cache_spec returned."""
        model = config.model_config
        if not layers:
            raise _refusal(model, "a rank has no layer of full attention")
        for name, layer in layers.items():
            if not isinstance(layer, specs.AttentionSpec) or isinstance(layer, _UNPAGED):
                raise _refusal(model, f"{name} needs a {type(layer).__name__}")
        register_all_kvcache_specs(config)
        try:
            self._groups = kv_cache_utils.get_kv_cache_groups(config, layers)
        except ValueError as error:
            raise _refusal(model, "its layers' kinds of KV cannot be unified") from error
        if len(self._groups) != 1:
            raise _refusal(model, f"its layers need {len(self._groups)} block tables")
        self._config = config
        self._layers = layers

    def describe(self) -> KvInfo:
        first = next(iter(self._layers.values()))
        layout = KvLayout(
            layers=len(self._layers),
            kv_heads=first.num_kv_heads,
            head_dim=first.head_size,
            dtype=str(first.dtype).removeprefix("torch."),
            block_bytes=sum(layer.page_size_bytes for layer in self._layers.values()),
        )
        return KvInfo(block_size=first.block_size, layout=layout)

    def configure(self, device_blocks: int) -> specs.KVCacheConfig:
        """Not get_kv_cache_configs, which refuses a cache smaller than the longest sequence."""
        cache, kv = self._config.cache_config, self.describe()
        cache.num_gpu_blocks = device_blocks + RESERVED
        cache.block_size = kv.block_size
        size = cache.num_gpu_blocks * kv.layout.block_bytes
        return kv_cache_utils.get_kv_cache_config_from_groups(self._config, self._groups, size)

    def blocks(self, device_blocks: int) -> KvBlocks:
        """Finds the tensors that the worker has made."""
        return KvBlocks([self._parts(name) for name in self._layers], device_blocks)

    def forms(self) -> list[Form]:
        modules = self._config.compilation_config.static_forward_context
        return [Form.of(modules[name], self._parts(name)) for name in self._layers]

    def _parts(self, name: str) -> list[Tensor]:
        """Views of one layer's cache that have the blocks on their first axis.

        npu   a (K, V) pair, each (blocks, tokens, heads, dim)
        cuda  (blocks, 2, tokens, heads, dim) or (2, blocks, ...), stored in any order
        cpu   (blocks, heads, tokens, 2 * dim), packed for the kernel

        MLA on cuda has no axis for keys and values either.
        """
        module = self._config.compilation_config.static_forward_context[name]
        cache, layer = module.kv_cache, self._layers[name]
        if not isinstance(cache, Tensor):
            return list(cache)
        if cache.ndim != 5:
            return [cache]
        block_dim = module.get_attn_backend().get_kv_cache_block_dim(
            layer.block_size,
            layer.num_kv_heads,
            layer.head_size,
            cache_dtype_str=self._config.cache_config.cache_dtype,
        )
        return list(cache.unbind(1 - block_dim))


def _refusal(model: ModelConfig, reason: str) -> ConfigError:
    return ConfigError(
        f"stepring cannot serve {model.architecture}: {reason}, and a sequence here has only one "
        "table of KV blocks. Use a model whose layers all have paged attention"
    )
