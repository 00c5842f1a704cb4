"""What the penalties take from each token's score, kept up to date on the device."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from workers.platform.tensors import buffer, upload
from workers.sequence import Sequence

UNSEEN = math.inf


@dataclass(slots=True)
class _History:
    slot: int
    length: int = 0  # of the tokens that the table knows
    counts: dict[int, int] = field(default_factory=dict)  # of the output's tokens


class Penalties:
    """`table` has a row of deductions for each of the sequences that drew with a penalty last.

    A token in neither the prompt nor the output has UNSEEN. A sequence that has lost its row gets
    another, which is filled from its tokens.
    """

    def __init__(self, device: torch.device, vocab_size: int, slots: int) -> None:
        self._device, self._slots, self._vocab_size = device, slots, vocab_size
        self.table = torch.empty(1, 1, dtype=torch.float32, device=device)  # until one is needed
        self._histories: dict[Sequence, _History] = {}  # the longest idle first
        self._free = list(reversed(range(slots)))

    def update(self, sequences: list[Sequence]) -> list[int]:
        """Catches up with their tokens. Gives each one's row, or -1 if it has no penalty."""
        penalized = [sequence for sequence in sequences if _has_penalty(sequence)]
        if not penalized:
            return [-1] * len(sequences)
        try:
            self._admit(penalized)
            self._follow(penalized)
        except BaseException:  # the table may now lack what the histories say it has
            self._histories, self._free = {}, list(reversed(range(self._slots)))
            raise
        return [history.slot if history else -1 for history in map(self._histories.get, sequences)]

    @contextmanager
    def assuming(self, drafts: Mapping[Sequence, tuple[int, ...]]) -> Iterator[None]:
        """After `update`. Meanwhile the table is as if those tokens had been added to them."""
        changes: dict[int, float] = {}
        for sequence, draft in drafts.items():
            history, asked = self._histories[sequence], sequence.sampling
            for token in draft:
                count = history.counts.get(token, 0) + draft.count(token)
                deduction = count * asked.frequency_penalty + asked.presence_penalty
                changes[history.slot * self._vocab_size + token] = deduction
        if not changes:
            yield
            return
        index, flat = upload(list(changes), self._device), self.table.view(-1)
        before = flat.index_select(0, index)
        flat.index_copy_(0, index, upload(list(changes.values()), self._device, np.float32))
        try:
            yield
        finally:
            flat.index_copy_(0, index, before)

    def release(self, sequence_ids: list[int]) -> None:
        ids = set(sequence_ids)
        for sequence in [each for each in self._histories if each.id in ids]:
            self._free.append(self._histories.pop(sequence).slot)

    def _admit(self, sequences: list[Sequence]) -> None:
        histories = self._histories
        if self.table.shape != (shape := (self._slots, self._vocab_size)):
            self.table = buffer(self._device, shape, torch.float32)
        for sequence in sequences:
            if history := histories.pop(sequence, None):
                histories[sequence] = history
        prompts = []
        for sequence in sequences:
            if sequence not in histories:
                slot = self._free.pop() if self._free else histories.pop(next(iter(histories))).slot
                histories[sequence] = _History(slot, sequence.prompt_length)
                self.table[slot].fill_(UNSEEN)
                if sequence.sampling.repetition_penalty not in (0, 1):
                    prompt = np.array(sequence.token_ids[: sequence.prompt_length], np.int64)
                    prompts.append(slot * self._vocab_size + np.unique(prompt))
        if prompts:
            places = np.concatenate(prompts)
            self._write(places, np.zeros(len(places), np.float32))

    def _follow(self, sequences: list[Sequence]) -> None:
        changes: dict[int, float] = {}
        for sequence in sequences:
            history, asked = self._histories[sequence], sequence.sampling
            counts, start = history.counts, history.slot * self._vocab_size
            frequency, presence = asked.frequency_penalty, asked.presence_penalty
            for token in sequence.token_ids[history.length :]:
                counts[token] = count = counts.get(token, 0) + 1
                # In float64, which not every device has, so that it is rounded only once.
                changes[start + token] = count * frequency + presence
            history.length = len(sequence.token_ids)
        if changes:
            self._write(np.array(list(changes)), np.array(list(changes.values())))

    def _write(self, places: np.ndarray, deductions: np.ndarray) -> None:
        index, values = upload(places, self._device), upload(deductions, self._device, np.float32)
        self.table.view(-1).index_copy_(0, index, values)


def _has_penalty(sequence: Sequence) -> bool:
    asked = sequence.sampling
    repeats = asked.repetition_penalty not in (0, 1)
    return repeats or bool(asked.frequency_penalty or asked.presence_penalty)
