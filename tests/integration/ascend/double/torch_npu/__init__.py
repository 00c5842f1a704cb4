"""Stands in for torch_npu, which needs CANN and an NPU. An `npu` tensor is a CPU tensor here.

The kernels are plain torch, and compute what the real ones are documented to. Whatever is not
defined raises, and test_torch_npu.py holds each public name to the real package.
"""

import torch
import torch.nn.functional as F

from . import _C, _emulation, distributed, npu, profiler  # noqa: F401

_emulation.install(npu)


def npu_rms_norm(input, gamma, epsilon=1e-06):
    rstd = (input.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (input * rstd * gamma).to(input.dtype), rstd


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-06):
    total = x1 + x2
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_swiglu(input, dim=-1):
    gate, up = input.chunk(2, dim)
    return F.silu(gate) * up


def npu_grouped_matmul(x, weight, *, bias, group_list, split_item, group_type, group_list_type):
    assert (bias, split_item, group_type, group_list_type) == (None, 2, 0, 1)
    [rows], [experts], used = x, weight, int(group_list.sum())
    parts = zip(rows[:used].split(group_list.tolist()), experts, strict=True)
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


def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    used = slot_indices >= 0
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache.view(-1, *new.shape[1:])[slot_indices[used].long()] = new[used]


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    block_table,
    num_heads,
    scale,
    input_layout,
    num_key_value_heads,
    sparse_mode,
    block_size,
):
    assert (input_layout, sparse_mode, query.shape[1]) == ("TND", 3, num_heads)
    assert query.dtype in (torch.float16, torch.bfloat16)
    output = torch.empty_like(query)
    start = 0
    for row, (end, length) in enumerate(
        zip(actual_seq_lengths, actual_seq_lengths_kv, strict=True)
    ):
        if block_table is None:
            keys, values = key[start:end], value[start:end]
        else:
            blocks = block_table[row, : -(-length // block_size)].long()
            shape = (-1, num_key_value_heads, query.shape[2])
            keys, values = (cache[blocks].view(shape)[:length] for cache in (key, value))
        # Mode 3 is causal, with the last query aligned to the last key.
        mask = torch.ones(end - start, len(keys), dtype=torch.bool).tril(len(keys) - end + start)
        by_head = (tensor.transpose(0, 1) for tensor in (query[start:end], keys, values))
        scores = F.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True)
        output[start:end] = scores.transpose(0, 1)
        start = end
    return output, torch.empty(0)


def npu_fusion_attention(query, key, value, head_num, input_layout):
    raise NotImplementedError("transformers only imports it")
