"""A device's sampler: the penalties' state, and the kernel that has proved right there.

A draw is the argmax of the scores plus Gumbel noise, and the noise is a hash of (seed, position,
token id). There is no generator state, so the batch, the device and a recompute change nothing.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stepring.v1.executor_pb2 import Logprobs
from stepring.v1.worker_pb2 import Spec
from workers.constraints.base import Ruling
from workers.platform.tensors import upload
from workers.sampling import edits, logprobs, reference, self_test
from workers.sampling.options import Kernel, MaskingKernel, pack
from workers.sampling.penalties import Penalties
from workers.sequence import DEAD_END, NOT_FINITE, Sequence

_FREE = Ruling()


@dataclass(slots=True)
class Draw:
    """The tokens of a batch, which the device may still be computing."""

    tokens: Tensor  # int64: a token, NOT_FINITE or DEAD_END for each row of logits
    columns: list[Tensor]  # what `logprobs` needs from the device; empty if no one asked
    asking: dict[int, Sequence]

    def logprobs(self, values: list[list[Any]]) -> dict[int, Logprobs]:
        """By row of logits. `values` has each of the columns as a list."""
        return logprobs.entries(self.asking, values)


class _Position(NamedTuple):
    """What a row of logits is for."""

    sequence: Sequence
    slot: int  # in the penalties' table
    assumed: tuple[int, ...]  # the part of the draft that comes before it
    ruling: Ruling | None


class Sampler:
    """Draws with plain torch until `warm_up` has found something faster."""

    def __init__(self, device: torch.device, vocab_size: int, max_rows: int) -> None:
        """`max_rows` counts sequences, whatever their drafts."""
        self._device, self._vocab_size, self._max_rows = device, vocab_size, max_rows
        self._penalties = Penalties(device, vocab_size, max_rows)
        self._editor = edits.Editor(device, vocab_size)
        self._kernel: Kernel = reference.pick
        self._masking_kernel: MaskingKernel | None = None

    def warm_up(self, dtype: torch.dtype) -> str:
        """Takes the device's kernel if it draws right from such logits. Gives a line to log."""
        name = "C" if self._device.type == "cpu" else "Triton"
        try:
            kernel, masking_kernel = _import_kernels(self._device)
            for each in dict.fromkeys([dtype, torch.float32]):  # edited logits are float32
                self_test.check(kernel, self._device, each, self._vocab_size, self._max_rows)
            if masking_kernel:
                self_test.check_masks(masking_kernel)
        except Exception as error:  # a compiler may raise anything
            # Triton's messages quote the source first, and end with the cause.
            cause = [type(error).__name__, *str(error).strip().splitlines()[-1:]]
            return f"warning: sampling runs without its {name} kernel: {': '.join(cause)}"
        self._kernel, self._masking_kernel = kernel, masking_kernel
        return f"sampling uses its {name} kernel"

    def draw(
        self, logits: Tensor, sequences: list[Sequence], drafts: list[tuple[int, ...]] | None = None
    ) -> Draw:
        """Picks each sequence's next token from its row of `logits`, which stay as they are.

        A sequence has a further row for each token of its draft. That is drawn as if the draft up
        to there were real, and leaves no trace. It never waits for the device. The sequences'
        tokens must be complete on the host.
        """
        rows = len(sequences) + sum(map(len, drafts or ()))
        if logits.shape != (rows, self._vocab_size) or not 0 < len(sequences) <= self._max_rows:
            raise ValueError(
                f"cannot draw {rows} tokens from logits of shape {tuple(logits.shape)}: "
                f"the sampler takes 1 to {self._max_rows} rows of {self._vocab_size}"
            )
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        slots = self._penalties.update(sequences)
        if rows > len(sequences) or any(sequence.constraints for sequence in sequences):
            positions = _positions(sequences, slots, drafts or [()] * rows)
            tokens = self._draw_at(logits, positions)
            sequences = [position.sequence for position in positions]
        else:
            options = pack(sequences, slots, self._vocab_size)
            tokens = self._kernel(logits, options, self._penalties.table)
        asking = {row: s for row, s in enumerate(sequences) if s.sampling.HasField("logprobs")}
        columns = logprobs.columns(logits, tokens, asking) if asking else []
        return Draw(tokens, columns, asking)

    def release(self, sequence_ids: list[int]) -> None:
        """These sequences draw no more."""
        self._penalties.release(sequence_ids)

    def _draw_at(self, logits: Tensor, positions: list[_Position]) -> Tensor:
        sequences, slots, assumed, rulings = map(list, zip(*positions, strict=True))
        options = pack(sequences, slots, self._vocab_size, list(map(len, assumed)))
        options["forced"] = [_forced(ruling) for ruling in rulings]
        parts = self._parts(positions)
        if len(parts) == 1:
            tokens = self._draw_part(logits, options, positions)
        else:
            tokens = torch.empty(len(positions), dtype=torch.int64, device=self._device)
            for rows in parts:
                index, some = upload(rows, self._device), [positions[row] for row in rows]
                drawn = self._draw_part(logits.index_select(0, index), options[rows], some)
                tokens.index_copy_(0, index, drawn)
        if not all(rulings):
            is_dead = upload([ruling is None for ruling in rulings], self._device, bool)
            tokens.masked_fill_(is_dead & (tokens != NOT_FINITE), DEAD_END)
        return tokens

    def _parts(self, positions: list[_Position]) -> list[list[int]]:
        """Rows that one call of the kernel can draw. A sequence has one row of penalties."""
        alike: dict[tuple[int, bool], list[int]] = defaultdict(list)
        for row, (_, slot, assumed, ruling) in enumerate(positions):
            alike[0 if slot < 0 else len(assumed), self._needs_edit(ruling)].append(row)
        parts = []
        for (_, needs_edit), rows in alike.items():
            most = reference.slice_rows(self._vocab_size) if needs_edit else len(rows)
            parts += [rows[start : start + most] for start in range(0, len(rows), most)]
        return parts

    def _draw_part(self, logits: Tensor, options: np.ndarray, positions: list[_Position]) -> Tensor:
        rulings, table = [_binding(each.ruling) for each in positions], self._penalties.table
        penalized = {each.sequence: each.assumed for each in positions if each.slot >= 0}
        with self._penalties.assuming(penalized):
            if self._needs_edit(rulings[0]):
                return self._kernel(self._editor.edited(logits, rulings), options, table)
            if self._masking_kernel and any(ruling.allowed for ruling in rulings):
                masks = edits.joined_masks(rulings, self._vocab_size)
                return self._masking_kernel(logits, options, table, masks)
            return self._kernel(logits, options, table)

    def _needs_edit(self, ruling: Ruling | None) -> bool:
        ruling = _binding(ruling)
        return bool(ruling.bias or (ruling.allowed and not self._masking_kernel))


def _positions(
    sequences: list[Sequence], slots: list[int], drafts: list[tuple[int, ...]]
) -> list[_Position]:
    positions = []
    for sequence, slot, draft in zip(sequences, slots, drafts, strict=True):
        rulings: list[Ruling | None] = [_FREE] * (1 + len(draft))
        if sequence.constraints:
            rulings = sequence.constraints.rulings(sequence.token_ids, draft)
        for depth, ruling in enumerate(rulings):
            positions.append(_Position(sequence, slot, draft[:depth], ruling))
    return positions


def _binding(ruling: Ruling | None) -> Ruling:
    """What it does to the logits, which is nothing where they do not decide."""
    return ruling if ruling and ruling.forced is None else _FREE


def _forced(ruling: Ruling | None) -> int:
    """At a dead end any token will do: the kernel only has to say if the logits are finite."""
    if ruling is None:
        return 0
    return -1 if ruling.forced is None else ruling.forced


def start_sampler(spec: Spec, device: torch.device, vocab_size: int) -> Sampler:
    """One that is warmed up for the spec's steps. The log says which kernel it has."""
    sampler = Sampler(device, vocab_size, spec.limits.max_step_sequences)
    print(sampler.warm_up(getattr(torch, spec.dtype)), flush=True)
    return sampler


def scratch_bytes(rows: int, vocab_size: int) -> int:
    """The most memory that a sampler takes on its device beside the logits."""
    per_logit = reference.BYTES_PER_LOGIT + edits.BYTES_PER_LOGIT
    temporaries = min(rows, reference.slice_rows(vocab_size)) * per_logit
    return (temporaries + rows * torch.float32.itemsize) * vocab_size


def _import_kernels(device: torch.device) -> tuple[Kernel, MaskingKernel | None]:
    """Either may be absent: the one needs a build with OpenMP, and the other Triton."""
    if device.type == "cpu":
        from workers.sampling import c_kernel

        return c_kernel.pick, c_kernel.pick
    from workers.sampling.triton_kernel import pick

    return pick, None
