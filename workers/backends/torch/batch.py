"""Lays the rows of a forward pass end to end as tensors."""

from torch import Tensor, tensor

from workers.backends.torch.attention import Attention, Plan
from workers.sequence import Row


class Batch:
    """A pass on a rank that computes every token, and holds its heads' KV for all of them."""

    def __init__(self, rows: list[Row], attention: Attention, windows: set[int | None]) -> None:
        size, pools, per_block = attention.kv.block_size, attention.kv.pools, attention.kv.slots
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []  # where each token's KV goes, in the pool that takes it
        sampling: list[int] = []  # the last token of each row that samples
        for row in rows:
            sequence, table = row.sequence, row.sequence.block_ids
            span = range(sequence.computed, sequence.computed + row.count)
            token_ids += sequence.token_ids[span.start : span.stop]
            positions += span
            slots += [table[p // size] * per_block + p % size // pools for p in span]
            if row.samples:
                sampling.append(len(token_ids) - 1)
        packed = tensor(token_ids + positions + slots + sampling, device=attention.device)
        self.token_ids, self.positions, self._slots, self._sampling = packed.split_with_sizes(
            [len(token_ids)] * 3 + [len(sampling)]
        )
        self._heads = attention.heads
        self._plans = {window: Plan(attention, rows, window) for window in windows}

    def own(self, by_token: Tensor) -> Tensor:
        """The part for the tokens that this rank takes through the layers."""
        return by_token

    def attend(self, qkv: Tensor, window: int | None, cache: Tensor) -> Tensor:
        """Stores the keys and values. From (own tokens, heads, size) to (own tokens, width)."""
        cache.index_copy_(0, self._slots, qkv[:, self._heads :])
        return self._plans[window].attend(qkv[:, : self._heads], cache)

    def sampling_rows(self, hidden: Tensor) -> Tensor:
        """From the hidden states of this rank's own tokens to those of all that sample."""
        return hidden.index_select(0, self._sampling)
