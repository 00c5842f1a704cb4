"""KV moves between the caches that vLLM's own runner shapes for its CUDA kernels, on the host."""

import sys
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.utils import set_kv_cache_layout
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from workers.backends.vllm import kv_axes
from workers.backends.vllm.cache import KvCacheLayout
from workers.transfer import reshard
from workers.transfer.errors import TransferError
from workers.transfer.plan import make_plan

PLAIN = {
    "flash_attn": "FlashAttentionBackend",
    "flashinfer": "FlashInferBackend",
    "triton_attn": "TritonAttentionBackend",
    "flex_attention": "FlexAttentionBackend",
}
LATENT = {
    "mla.flashattn_mla": "FlashAttnMLABackend",
    "mla.flashmla": "FlashMLABackend",
    "mla.flashinfer_mla": "FlashInferMLABackend",
    "mla.cutlass_mla": "CutlassMLABackend",
    "mla.tokenspeed_mla": "TokenspeedMLABackend",
    "mla.triton_mla": "TritonMLABackend",
}
# It has the plain shape, but its keys are in tiles.
TILED = {"rocm_attn": "RocmAttentionBackend"}
GPU_LIBRARIES = ["vllm.vllm_flash_attn", "flashinfer"]
GPU_LIBRARIES += [f"flashinfer.{name}" for name in ("decode", "prefill", "utils")]
LAYERS, TOKENS, DIM = 2, 64, 32


@pytest.fixture(scope="module")
def backends():
    absent = {name: MagicMock() for name in GPU_LIBRARIES if name not in sys.modules}
    sys.modules.update(absent)
    import_module("vllm.model_executor.layers.attention.mla_attention")
    # These make a workspace on the GPU as they load.
    with (
        patch("torch.zeros"),
        patch("torch.empty"),
        patch("vllm.utils.platform_utils.num_compute_units"),
    ):
        for name in "flashinfer_mla", "cutlass_mla":
            import_module(f"vllm.v1.attention.backends.mla.{name}")
    yield {
        name: getattr(import_module(f"vllm.v1.attention.backends.{name}"), backend)
        for name, backend in (PLAIN | LATENT | TILED).items()
    }
    set_kv_cache_layout(None)
    for name in absent:
        del sys.modules[name]


class Rank:
    def __init__(self, backend, heads, order="NHD", block=32, cache_dtype="auto", **cache):
        dtype = torch.bfloat16 if cache_dtype == "auto" else torch.uint8
        kind = specs.MLAAttentionSpec if backend.is_mla() else specs.FullAttentionSpec
        spec = kind(block_size=block, num_kv_heads=len(heads), head_size=DIM, dtype=dtype)
        names, self.count = [f"layers.{index}" for index in range(LAYERS)], TOKENS // block
        config = MagicMock(speculative_config=None)
        config.model_config.quantization, config.device_config.device_type = None, "cuda"
        config.cache_config = SimpleNamespace(
            **{"cache_dtype": cache_dtype, "calculate_kv_scales": False} | cache
        )
        group = SimpleNamespace(
            kv_cache_spec=spec, backend=backend, kv_cache_group_id=0, layer_names=names
        )
        runner = SimpleNamespace(
            _kv_cache_spec_attn_group_iterator=lambda: [group],
            runner_only_attn_layers=(),
            cache_config=config.cache_config,
        )
        size = (1 + self.count) * spec.page_size_bytes
        set_kv_cache_layout(order)
        self.tensors = GPUModelRunner._reshape_kv_cache_tensors(
            runner, {name: torch.zeros(size, dtype=torch.int8) for name in names}, [16]
        )
        impl = backend.get_impl_cls()
        config.compilation_config.static_forward_context = {
            name: SimpleNamespace(
                kv_cache=tensor, get_attn_backend=lambda: backend, impl=object.__new__(impl)
            )
            for name, tensor in self.tensors.items()
        }
        with patch("workers.backends.vllm.cache.register_all_kvcache_specs"):
            layout = KvCacheLayout(config, dict.fromkeys(names, spec))
        self.blocks, self.kv, self._block = layout.blocks(self.count), layout.describe(), block
        self.kv.layout.first_kv_head = heads.start
        kv_axes.describe(self.kv.layout, layout.forms(), config)

    def slots(self):
        """Views as the kernels index them, by layer and then (kernel's block, token, ...)."""
        return [
            part[self._block // 16 :]
            for tensor in self.tensors.values()
            for part in (tensor.unbind(1) if tensor.ndim == 5 else [tensor[:, :, None]])
        ]

    def pull(self, sources):
        blocks = self.blocks.read(range(self.count))
        for share in make_plan([each.kv for each in sources], self.kv):
            source, what = sources[share.source], (0, range(TOKENS), share.layers, share.heads)
            piece = reshard.gather(source.blocks.read(range(source.count)), source.kv, *what)
            reshard.scatter(piece, blocks, self.kv, *what)
        self.blocks.write(range(self.count), blocks)


def assert_joins(sources, target):
    for source in sources:
        for part in source.slots():
            part.normal_()
    target.pull(sources)
    for ours, *theirs in zip(target.slots(), *(each.slots() for each in sources), strict=True):
        assert torch.equal(ours, torch.cat(theirs, dim=2))


@pytest.mark.parametrize("order", ["NHD", "HND"])
@pytest.mark.parametrize("name", PLAIN)
def test_heads_move_to_another_kernel_order_and_block_size(backends, name, order):
    sources = [Rank(backends[name], heads, order) for heads in (range(2), range(2, 4))]
    assert_joins(sources, Rank(backends["flash_attn"], range(4), "HND", block=16))


@pytest.mark.parametrize("name", LATENT)
def test_a_latent_moves_to_another_kernel_and_block_size(backends, name):
    target = Rank(backends["mla.triton_mla"], range(1), block=64)
    assert_joins([Rank(backends[name], range(1))], target)


def test_a_plain_shape_is_not_trusted_from_another_kernel(backends):
    source, target = (Rank(backends["rocm_attn"], range(count)) for count in (2, 1))
    with pytest.raises(TransferError, match=r"opaque.*RocmAttentionImpl \[16, 2, 32\]"):
        make_plan([source.kv], target.kv)


@pytest.mark.parametrize(
    ("theirs", "ours", "refusal"),
    [
        ({"cache_dtype": "fp8"}, {"cache_dtype": "fp8_e4m3"}, None),
        ({"cache_dtype": "fp8"}, {"cache_dtype": "fp8_e5m2"}, "fp8_e4m3 .* prefill .* fp8_e5m2"),
        (*[{"cache_dtype": "fp8", "calculate_kv_scales": True}] * 2, "a worker has calculated"),
    ],
)
def test_quantized_caches_must_have_one_format_and_the_same_scales(backends, theirs, ours, refusal):
    source = Rank(backends["flash_attn"], range(2), **theirs)
    target = Rank(backends["flashinfer"], range(1, 2), **ours)
    if refusal:
        with pytest.raises(TransferError, match=refusal):
            make_plan([source.kv], target.kv)
    else:
        assert [share.heads for share in make_plan([source.kv], target.kv)] == [range(1, 2)]
