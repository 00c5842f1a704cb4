"""Lays the rows of a forward pass end to end as tensors."""

from typing import Self

from torch import Tensor

from workers.backends.torch.attention import Attention, AttentionPlan
from workers.backends.torch.kv_cache import store
from workers.platform.tensors import upload
from workers.sampling.feedback import Feedback
from workers.sequence import Row


class Batch:
    """A pass on a rank that computes every token, and holds its heads' KV for all of them."""

    def __init__(self, rows: list[Row], attention: Attention, windows: set[int | None]) -> None:
        size, pools, per_block = attention.kv.block_size, attention.kv.pools, attention.kv.slots
        token_ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []  # where each token's KV goes, in the pool that takes it
        sampling: list[int] = []  # the last known token of each row, and its draft
        for row in rows:
            sequence, table = row.sequence, row.sequence.block_ids
            span = range(sequence.computed, sequence.computed + row.count)
            token_ids += row.token_ids
            positions += span
            slots += [table[p // size] * per_block + p % size // pools for p in span]
            sampling += range(len(token_ids) - 1 - len(row.draft), len(token_ids))
        packed = upload(token_ids + positions + slots + sampling, attention.device)
        self.token_ids, self.positions, self._slot_mapping, self._sampling = (
            packed.split_with_sizes([len(token_ids)] * 3 + [len(sampling)])
        )
        self._heads, self._per_block = attention.heads, per_block
        self._plan(rows, attention, windows)

    def _plan(self, rows: list[Row], attention: Attention, windows: set[int | None]) -> None:
        self._plans = {window: AttentionPlan(attention, rows, window) for window in windows}

    def apply_feedback(self, feedback: Feedback | None, spare_block: int) -> Self:
        """With the tokens that only the device has as yet."""
        if feedback:
            feedback.put_tokens(self.token_ids)
            pad_slot = spare_block * self._per_block
            feedback.mask_stopped_slots(self._slot_mapping, feedback.offsets, pad_slot)
        return self

    def own(self, by_token: Tensor) -> Tensor:
        """The part for the tokens that this rank takes through the layers."""
        return by_token

    def attend(self, qkv: Tensor, window: int | None, cache: Tensor) -> Tensor:
        """Stores the keys and values. From (own tokens, heads, size) to (own tokens, width)."""
        store(cache, self._slot_mapping, qkv[:, self._heads :])
        return self._plans[window].attend(qkv[:, : self._heads], cache)

    def sampling_rows(self, hidden: Tensor) -> Tensor:
        """From the hidden states of this rank's own tokens to those that a token is drawn from."""
        return self.rows_at(hidden, self._sampling)

    def rows_at(self, hidden: Tensor, offsets: Tensor) -> Tensor:
        """Likewise, to those of any of the pass's tokens."""
        return hidden.index_select(0, offsets)
