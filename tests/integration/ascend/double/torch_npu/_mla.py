"""The kernels of multi-head latent attention, with the limits that the manuals give for them."""

from itertools import pairwise

import torch

_LATENT, _ROPE = 512, 64
_HALF = torch.float16, torch.bfloat16


def npu_interleave_rope(x, cos, sin):
    """Takes pairs that lie side by side, and gives all their first numbers before the second."""
    assert x.shape[3:] == (_ROPE,)
    assert cos.shape == sin.shape == (len(x), 1, x.shape[2], _ROPE)
    first, second = x[..., ::2].float(), x[..., 1::2].float()
    turned = torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin
    return turned.to(x.dtype)


def npu_kv_rmsnorm_rope_cache(
    kv,
    gamma,
    cos,
    sin,
    index,
    k_cache,
    ckv_cache,
    *,
    c_kv_scale,
    epsilon,
    cache_mode,
    is_output_kv=False,
):
    assert (c_kv_scale, cache_mode, index.dtype) == (None, "PA", torch.int64)
    assert kv.dtype == k_cache.dtype == ckv_cache.dtype in _HALF
    latent, rope = kv.split([_LATENT, _ROPE], -1)
    rstd = (latent.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    outputs = npu_interleave_rope(rope, cos, sin), (latent * rstd * gamma).to(kv.dtype)
    used = index >= 0
    for new, cache in zip(outputs, (k_cache, ckv_cache), strict=True):
        cache.view(-1, new.shape[-1])[index[used]] = new.flatten(0, 2)[used]
    return k_cache, ckv_cache, *(each if is_output_kv else each * torch.nan for each in outputs)


def npu_paged_cache_load(
    key_cache, value_cache, block_table, context_lens, *, seq_starts, key, value
):
    """The rows' tokens from `seq_starts` on, end to end."""
    size, places = key_cache.shape[1], []
    for table, start, length in zip(block_table, seq_starts, context_lens, strict=True):
        positions = torch.arange(start, start + length)
        places.append(table[positions // size] * size + positions % size)
    for cache, output in (key_cache, key), (value_cache, value):
        assert cache.dtype == output.dtype
        output.copy_(cache.flatten(0, 1)[torch.cat(places)])
    return key, value


def npu_attention_update(lse, local_out, update_type):
    """Joins what attention gave for several runs of keys."""
    assert update_type == 0
    weights = torch.stack(lse).softmax(0)
    return (torch.stack(local_out) * weights[..., None]).sum(0), torch.empty(0)


def npu_transpose_batchmatmul(input, weight, *, perm_y):
    return torch.bmm(input, weight).permute(perm_y).contiguous()


def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    query_rope,
    key_rope,
    atten_mask,
    actual_seq_qlen,
    actual_seq_kvlen,
    block_table,
    num_query_heads,
    num_key_value_heads,
    softmax_scale,
    input_layout,
    sparse_mode,
    block_size,
):
    """Only over a paged latent, which is both the keys and the values."""
    assert query.dtype == key.dtype == query_rope.dtype == key_rope.dtype in _HALF
    assert num_query_heads == query.shape[1] in (1, 2, 4, 8, 16, 32, 64, 128)
    assert key.shape[1:] == (num_key_value_heads, block_size, _LATENT) == (1, *value.shape[2:])
    assert (input_layout, sparse_mode) in (("BNSD_NBSD", 0), ("TND_NTD", 3))
    queries = torch.cat([query, query_rope], -1).view(len(query), num_query_heads, -1)
    ends = actual_seq_qlen if input_layout == "TND_NTD" else range(1, len(query) + 1)
    assert ends[-1] == len(query)
    outputs = []
    for (start, end), length, table in zip(
        pairwise([0, *ends]), actual_seq_kvlen, block_table, strict=True
    ):
        assert end - start <= 16
        blocks = table[: -(-length // block_size)].long()
        latent, rope = (each[blocks].flatten(0, 2)[:length, None] for each in (key, key_rope))
        keys = torch.cat([latent, rope], -1)
        outputs.append(_attend(queries[start:end], keys, latent, softmax_scale, True)[0])
    by_head = torch.cat(outputs).transpose(0, 1).contiguous()
    return by_head if input_layout == "TND_NTD" else by_head[:, :, None], torch.empty(0)


def _attend_unpaged(query, key, value, query_rope, key_rope, ends, key_ends, scale, sparse_mode):
    """What npu_fused_infer_attention_score does with TND, if it is asked for the softmax's sums."""
    if query_rope is not None:
        assert query.shape[2] == key.shape[2] == value.shape[2] == 128
        assert query_rope.dtype == key_rope.dtype == query.dtype
        query, key = torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)
    assert query.dtype == key.dtype == value.dtype
    assert (ends[-1], key_ends[-1], sparse_mode in (0, 3)) == (len(query), len(key), True)
    rows = [
        _attend(query[start:end], key[first:last], value[first:last], scale, sparse_mode == 3)
        for (start, end), (first, last) in zip(
            pairwise([0, *ends]), pairwise([0, *key_ends]), strict=True
        )
    ]
    return tuple(torch.cat(each) for each in zip(*rows, strict=True))


def _attend(query, key, value, scale, is_causal):
    """All are (tokens, heads, dim), and the last query is aligned to the last key."""
    queries, keys, values = (each.float().transpose(0, 1) for each in (query, key, value))
    scores = queries @ keys.mT * scale
    if is_causal:
        is_ahead = torch.ones(scores.shape[1:], dtype=torch.bool).triu(len(key) - len(query) + 1)
        scores.masked_fill_(is_ahead, -torch.inf)
    output, sums = scores.softmax(-1) @ values, scores.logsumexp(-1, keepdim=True)
    return output.transpose(0, 1).to(query.dtype), sums.transpose(0, 1)
