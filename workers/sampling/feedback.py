"""Hands one pass's tokens to the next on the device, before the host has seen them."""

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from workers.platform.tensors import upload
from workers.sequence import Row, Sequence


class Feedback:
    """The rows of a pass that decode a token of the pass before. No method waits for the device."""

    def __init__(self, rows: list[Row], sampled: list[Sequence], tokens: Tensor) -> None:
        """`tokens` has one for each of `sampled`."""
        self.sequences: list[Sequence] = []
        self.offsets: list[int] = []  # of their tokens, when the rows lie end to end
        self._sources: list[int] = []
        self._tokens = tokens
        places, offset = {sequence: at for at, sequence in enumerate(sampled)}, 0
        for row in rows:
            if (source := places.get(row.sequence)) is not None:
                self.sequences.append(row.sequence)
                self.offsets.append(offset)
                self._sources.append(source)
            offset += row.count

    @property
    def may_stop(self) -> bool:
        return any(sequence.stop_ids for sequence in self.sequences)

    def put_tokens(self, token_ids: Tensor) -> None:
        """Overwrites the placeholders among a pass's inputs."""
        offsets, sources = upload([self.offsets, self._sources], self._tokens.device)
        token_ids.index_copy_(0, offsets, self._tokens.index_select(0, sources))

    def mask_stopped_slots(self, slots: Tensor, offsets: ArrayLike, pad_slot: int) -> None:
        """A row whose token is a stop token must write no KV, so its slot becomes `pad_slot`.

        `offsets` has each of the sequences' places in `slots`.
        """
        counts = [len(sequence.stop_ids) for sequence in self.sequences]
        packed = b"".join([sequence.packed_stop_ids for sequence in self.sequences])
        stop_ids = np.frombuffer(packed, np.int64)
        pairs = np.repeat([np.asarray(offsets), self._sources], counts, axis=1)
        places, sources, stops = upload(np.vstack([pairs, stop_ids]), self._tokens.device)
        # In float32, which every device adds natively.
        hits = (self._tokens.index_select(0, sources) == stops).float()
        stopped = hits.new_zeros(len(slots)).index_add_(0, places, hits)
        slots.masked_fill_(stopped > 0, pad_slot)
