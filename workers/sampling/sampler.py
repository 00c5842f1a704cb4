"""A device's sampler: the penalties' state, and the kernel that has proved right there.

A draw is the argmax of the scores plus Gumbel noise, and the noise is a hash of (seed, position,
token id). There is no generator state, so the batch, the device and a recompute change nothing.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepring.v1.executor_pb2 import Logprobs
from stepring.v1.worker_pb2 import Spec
from workers.sampling import logprobs, reference, self_test
from workers.sampling.options import Kernel, pack
from workers.sampling.penalties import Penalties
from workers.sequence import Sequence


@dataclass(slots=True)
class Draw:
    """The tokens of a batch, which the device may still be computing."""

    tokens: Tensor  # int64: a token or NOT_FINITE for each row
    columns: list[Tensor]  # what `logprobs` needs from the device; empty if no one asked
    asking: list[Sequence]

    def logprobs(self, values: list[list[Any]]) -> dict[int, Logprobs]:
        """By sequence id. `values` has each of the columns as a list."""
        return logprobs.entries(self.asking, values)


class Sampler:
    """Draws with plain torch until `warm_up` has found something faster."""

    def __init__(self, device: torch.device, vocab_size: int, max_rows: int) -> None:
        self._device, self._vocab_size, self._max_rows = device, vocab_size, max_rows
        self._penalties = Penalties(device, vocab_size, max_rows)
        self._kernel: Kernel = reference.pick

    def warm_up(self, dtype: torch.dtype) -> str:
        """Takes the device's kernel if it draws right from such logits. Gives a line to log."""
        name = "C" if self._device.type == "cpu" else "Triton"
        try:
            kernel = _import_kernel(self._device)
            self_test.check(kernel, self._device, dtype, self._vocab_size, self._max_rows)
        except Exception as error:  # a compiler may raise anything
            # Triton's messages quote the source first, and end with the cause.
            cause = [type(error).__name__, *str(error).strip().splitlines()[-1:]]
            return f"warning: sampling runs without its {name} kernel: {': '.join(cause)}"
        self._kernel = kernel
        return f"sampling uses its {name} kernel"

    def draw(self, logits: Tensor, sequences: list[Sequence]) -> Draw:
        """Picks each sequence's next token from its row of `logits`, which stay as they are.

        It never waits for the device. The sequences' tokens must be complete on the host.
        """
        rows = len(sequences)
        if logits.shape != (rows, self._vocab_size) or not 0 < rows <= self._max_rows:
            raise ValueError(
                f"cannot draw for {rows} sequences from logits of shape {tuple(logits.shape)}: "
                f"the sampler takes 1 to {self._max_rows} rows of {self._vocab_size}"
            )
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        options = pack(sequences, self._penalties.update(sequences), self._vocab_size)
        tokens = self._kernel(logits, options, self._penalties.table)
        asking = {row: s for row, s in enumerate(sequences) if s.sampling.HasField("logprobs")}
        columns = logprobs.columns(logits, tokens, asking) if asking else []
        return Draw(tokens, columns, list(asking.values()))

    def release(self, sequence_ids: list[int]) -> None:
        """These sequences draw no more."""
        self._penalties.release(sequence_ids)


def start_sampler(spec: Spec, device: torch.device, vocab_size: int) -> Sampler:
    """One that is warmed up for the spec's steps. The log says which kernel it has."""
    sampler = Sampler(device, vocab_size, spec.limits.max_step_sequences)
    print(sampler.warm_up(getattr(torch, spec.dtype)), flush=True)
    return sampler


def scratch_bytes(rows: int, vocab_size: int) -> int:
    """The most memory that a sampler takes on its device beside the logits."""
    temporaries = min(rows, reference.slice_rows(vocab_size)) * reference.BYTES_PER_LOGIT
    return (temporaries + rows * torch.float32.itemsize) * vocab_size


def _import_kernel(device: torch.device) -> Kernel:
    """Either may be absent: the one needs a build with OpenMP, and the other Triton."""
    if device.type == "cpu":
        from workers.sampling.c_kernel import pick
    else:
        from workers.sampling.triton_kernel import pick
    return pick
