"""The paged attention kernel, with the limits of the real one."""

import torch


def flash_attention(query, key, value, starts, key_starts, max_q, max_k, *_, **options):
    """What FlashAttention 2's mha_varlen_fwd checks and computes when it has a block table."""
    tables, lengths = options["block_table"], options["seqused_k"]
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert all(each.dtype == torch.int32 for each in (starts, key_starts, tables, lengths))
    assert all(each.stride(-1) == 1 for each in (query, key, value, starts, tables, lengths))
    assert len(starts) == len(key_starts) == len(tables) + 1 == len(lengths) + 1
    (_, heads, size), (_, page, kv_heads, _) = query.shape, key.shape
    assert key.shape == value.shape
    assert (page % 256, size % 8, heads % kv_heads) == (0, 0, 0)
    assert size <= 256
    assert starts.diff().tolist() == [max_q] * len(query) == [1] * len(query)
    left = options.get("window_size_left", -1)
    output = torch.empty_like(query)
    for row, length in enumerate(lengths.tolist()):
        assert 0 < length <= min(max_k, tables.shape[1] * page)
        seen = torch.arange(0 if left < 0 else max(0, length - 1 - left), length)
        keys, values = (
            each[tables[row, seen // page], seen % page].repeat_interleave(heads // kv_heads, 1)
            for each in (key, value)
        )
        scores = torch.einsum("hd,khd->hk", query[row].float(), keys.float()) * options["scale"]
        output[row] = torch.einsum("hk,khd->hd", scores.softmax(1), values.float())
    return output, *(torch.empty(0) for _ in range(4))
