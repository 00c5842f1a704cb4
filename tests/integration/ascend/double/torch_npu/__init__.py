"""Stands in for torch_npu, which needs CANN and an NPU. An `npu` tensor is a CPU tensor here.

The kernels are plain torch, and compute what the real ones are documented to. Whatever is not
defined raises, and test_torch_npu.py holds each public name to the real package.
"""

import ascend_library
import torch
import torch.nn.functional as F

from . import _C, _attention, _emulation, _mla, atb, distributed, npu, profiler  # noqa: F401
from ._formats import get_npu_format, get_storage_size, npu_format_cast  # noqa: F401
from ._int8 import npu_dynamic_quant, npu_quant_matmul, npu_quantize  # noqa: F401
from ._mla import (  # noqa: F401
    npu_attention_update,
    npu_fused_infer_attention_score_v2,
    npu_interleave_rope,
    npu_kv_rmsnorm_rope_cache,
    npu_transpose_batchmatmul,
)

_emulation.install(npu)
ascend_library.install()


def npu_rms_norm(input, gamma, epsilon=1e-06):
    rstd = (input.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (input * rstd * gamma).to(input.dtype), rstd


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-06):
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_swiglu(input, dim=-1):
    gate, up = input.chunk(2, dim)
    return F.silu(gate) * up


def npu_grouped_matmul(
    x,
    weight,
    *,
    bias=None,
    scale=None,
    per_token_scale=None,
    group_list,
    split_item,
    group_type,
    group_list_type,
    output_dtype=None,
):
    assert (bias, split_item, group_type, group_list_type) == (None, 2, 0, 1)
    [rows], [experts], used = x, weight, int(group_list.sum())
    parts = zip(rows[:used].split(group_list.tolist()), experts, strict=True)
    if scale:
        pairs = zip(parts, scale[0], strict=True)
        products = torch.cat(
            [npu_quant_matmul(*pair, by, output_dtype=float) for pair, by in pairs]
        )
        products = (products * per_token_scale[0][:used, None]).to(output_dtype)
    else:
        products = torch.cat([part @ expert for part, expert in parts])
    return [F.pad(products, (0, 0, 0, len(rows) - used))]


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs):
    copies = permuted_tokens[sorted_indices.long()].unflatten(0, probs.shape)
    return (copies * probs[..., None]).sum(1).to(permuted_tokens.dtype)


def _npu_matmul_add_fp32(x, weight, C):
    C += x.float().T @ weight.float()


def _npu_rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox_style):
    assert is_neox_style
    cos, sin = cos_sin_cache[positions].unsqueeze(1).chunk(2, -1)
    for tensor in (query, key):
        heads = tensor.view(len(positions), -1, head_size)
        low, high = heads.chunk(2, -1)
        heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], -1))


def npu_rotary_mul(input, r1, r2):
    low, high = input.chunk(2, -1)
    return input * r1 + torch.cat([-high, low], -1) * r2


def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    used = slot_indices >= 0
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache.view(-1, *new.shape[1:])[slot_indices[used].long()] = new[used]


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv,
    antiquant_scale=None,
    block_table=None,
    query_rope=None,
    key_rope=None,
    num_heads,
    scale,
    pre_tokens=2**31 - 1,
    next_tokens=2**31 - 1,
    input_layout,
    num_key_value_heads,
    sparse_mode=0,
    block_size=0,
    antiquant_mode=0,
    softmax_lse_flag=False,
):
    assert query.dtype in (torch.float16, torch.bfloat16)
    assert antiquant_scale is None
    shape, ends = query.shape, actual_seq_lengths
    if softmax_lse_flag:
        assert (input_layout, block_table, num_heads) == ("TND", None, num_key_value_heads)
        ropes, all_ends = (query_rope, key_rope), (ends, actual_seq_lengths_kv)
        return _mla._attend_unpaged(query, key, value, *ropes, *all_ends, scale, sparse_mode)
    assert query_rope is None
    assert pre_tokens == next_tokens == 2**31 - 1
    if (input_layout, sparse_mode) == ("TND", 0):  # with no mask, as in a vision tower
        assert (atten_mask, block_table, ends) == (None, None, actual_seq_lengths_kv)
        by_image = (each.transpose(0, 1).tensor_split(ends[:-1], 1) for each in (query, key, value))
        parts = [
            F.scaled_dot_product_attention(*it, scale=scale) for it in zip(*by_image, strict=True)
        ]
        return torch.cat(parts, 1).transpose(0, 1), torch.empty(0)
    if input_layout == "BSH":
        _attention.check_paged_decode(
            query, key, value, block_table, block_size, actual_seq_lengths_kv
        )
        query, ends = query.view(len(query), num_heads, -1), list(range(1, len(query) + 1))
    else:
        assert (input_layout, sparse_mode, query.shape[1]) == ("TND", 3, num_heads)
    output = _attention.attend(
        query,
        key,
        value,
        block_table,
        ends,
        num_key_value_heads,
        scale,
        actual_seq_lengths_kv=actual_seq_lengths_kv,
    )
    return output.view(shape), torch.empty(0)


def npu_fusion_attention(query, key, value, head_num, input_layout):
    raise NotImplementedError("transformers only imports it")
