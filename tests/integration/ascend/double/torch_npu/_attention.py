"""Fused infer attention as one operator, so that a graph can record it and change its lengths."""

import torch
import torch.nn.functional as F


def check_paged_decode(query, key, value, block_table, block_size, lengths):
    """The limits that the manual gives for pages and a single query."""
    assert all(each.is_contiguous() for each in (query, key, value, block_table))
    assert query.shape[:2] == (len(block_table), 1)
    assert key.shape == value.shape == (len(key), block_size, key.shape[2])
    assert block_size in range(16, 513, 16)
    assert block_table.dtype == torch.int32
    assert len(lengths) == len(block_table)
    blocks = [-(-length // block_size) for length in lengths]
    assert max(blocks) <= block_table.shape[1]
    assert sum(blocks) <= len(key)


def _attend(query, key, value, block_table, ends, kv_heads, scale, *, actual_seq_lengths_kv):
    output = torch.empty_like(query)
    start = 0
    for row, (end, length) in enumerate(zip(ends, actual_seq_lengths_kv, strict=True)):
        if block_table is None:
            keys, values = key[start:end], value[start:end]
        else:
            blocks = block_table[row, : -(-length // key.shape[1])].long()
            shape = (-1, kv_heads, query.shape[2])
            keys, values = (cache[blocks].view(shape)[:length] for cache in (key, value))
        # Mode 3 is causal, with the last query aligned to the last key.
        mask = torch.ones(end - start, len(keys), dtype=torch.bool).tril(len(keys) - end + start)
        by_head = (tensor.transpose(0, 1) for tensor in (query[start:end], keys, values))
        scores = F.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True)
        output[start:end] = scores.transpose(0, 1)
        start = end
    return output


_library = torch.library.Library("doubled_npu", "DEF")
_library.define(
    "attend(Tensor query, Tensor key, Tensor value, Tensor? block_table, int[] ends, int kv_heads,"
    " float scale, *, int[] actual_seq_lengths_kv) -> Tensor"
)
_library.impl("attend", _attend, "CompositeExplicitAutograd")
attend = torch.ops.doubled_npu.attend.default
