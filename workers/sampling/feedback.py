"""Hands one pass's tokens to the next on the device, before the host has seen them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from workers.platform.tensors import upload
from workers.sequence import NOT_FINITE, Row, Sequence


class Drawn(NamedTuple):
    """What a pass has left on the device."""

    sequences: list[Sequence]
    tokens: Tensor  # one for each
    unfinished: set[Sequence]  # prompts, whose token counts only if it is NOT_FINITE


class Feedback:
    """The rows whose sequences were in the pass before. No method waits for the device."""

    def __init__(self, rows: list[Row], drawn: Drawn) -> None:
        # First come those that decode its token, and then those that go on with their prompt.
        self.sequences: list[Sequence] = []
        self.offsets: list[int] = []  # of their first tokens, when the rows lie end to end
        self._sources: list[int] = []
        self._tokens = drawn.tokens
        places, offset = {sequence: at for at, sequence in enumerate(drawn.sequences)}, 0
        chunks = []
        for row in rows:
            if (source := places.get(row.sequence)) is not None:
                if row.sequence in drawn.unfinished:
                    chunks.append((row, offset, source))
                else:
                    self.sequences.append(row.sequence)
                    self.offsets.append(offset)
                    self._sources.append(source)
            offset += row.count
        self._decodes = len(self.sequences)
        self._chunks = [(source, row.count) for row, _, source in chunks]
        self.sequences += [row.sequence for row, _, _ in chunks]
        self.offsets += [offset for _, offset, _ in chunks]

    def put_tokens(self, token_ids: Tensor) -> None:
        """Overwrites the placeholders among a pass's inputs."""
        if self._decodes:
            pairs = [self.offsets[: self._decodes], self._sources]
            offsets, sources = upload(pairs, self._tokens.device)
            token_ids.index_copy_(0, offsets, self._tokens.index_select(0, sources).clamp_(min=0))

    def mask_stopped_slots(self, slots: Tensor, offsets: ArrayLike, pad_slot: int) -> None:
        """A row after a stop token or NOT_FINITE must write no KV, so its slots become `pad_slot`.

        `offsets` has each of the sequences' first places in `slots`.
        """
        places, sources, stops = upload(self._conditions(np.asarray(offsets)), self._tokens.device)
        # In float32, which every device adds natively.
        hits = (self._tokens.index_select(0, sources) == stops).float()
        stopped = hits.new_zeros(len(slots)).index_add_(0, places, hits)
        slots.masked_fill_(stopped > 0, pad_slot)

    def _conditions(self, offsets: np.ndarray) -> np.ndarray:
        """Columns of a slot's place, a token's place, and a value of it that voids the slot."""
        decoding = self.sequences[: self._decodes]
        counts = np.array([len(sequence.packed_stop_ids) // 8 for sequence in decoding], np.int64)
        stop_ids = np.frombuffer(b"".join([each.packed_stop_ids for each in decoding]), np.int64)
        pairs = np.repeat([offsets[: self._decodes], self._sources], counts, axis=1)
        parts = [np.vstack([pairs, stop_ids])]
        for offset, (source, count) in zip(offsets[self._decodes :], self._chunks, strict=True):
            parts.append(
                np.stack(np.broadcast_arrays(offset + np.arange(count), source, NOT_FINITE))
            )
        return np.hstack(parts, dtype=np.int64, casting="unsafe")
