"""A program: checks the sampler's Triton kernel on the cpu. It needs TRITON_INTERPRET=1."""

import numpy as np
import torch

from tests.workers.sampling.support import CPU, batch, released, sequence
from workers.constraints.base import Bias, Ruling
from workers.constraints.masks import Mask
from workers.sampling import reference, self_test, triton_kernel
from workers.sampling.edits import Editor
from workers.sampling.options import pack
from workers.sampling.penalties import Penalties


def arguments(logits, sequences):
    rows, vocab_size = logits.shape
    penalties = Penalties(CPU, vocab_size, rows)
    return logits, pack(sequences, penalties.update(sequences), vocab_size), penalties.table


def main():
    self_test.check(triton_kernel.pick, CPU, torch.bfloat16, 5000, 256)
    count = 0
    for seed in 3, 4, 5:  # all three dtypes, and from one block to three
        tokens = triton_kernel.pick(*arguments(*batch(seed))).tolist()
        assert tokens == released(seed), f"batch {seed}: {tokens}"
        count += len(tokens)

    # As on an NPU: small blocks, several for each program. These options need the top_k-th score.
    triton_kernel._BLOCK["cpu"], triton_kernel._PROGRAMS["cpu"] = 64, 26
    logits = torch.randn(26, 150, generator=torch.Generator().manual_seed(0))
    logits[::2], logits[1] = logits[::2].round(), torch.nan
    sequences = [sequence([0], temperature=1, top_k=12, top_p=0.6, seed=s) for s in range(26)]
    logits, options, table = arguments(logits, sequences)
    options["forced"][[3, 5]] = 149
    logits[5, 149], logits[7, 70], logits[9], logits[11, 1:] = (
        torch.nan,
        torch.inf,
        *[-torch.inf] * 2,
    )
    tokens = triton_kernel.pick(logits, options, table).tolist()
    assert tokens == reference.pick(logits, options, table).tolist()
    assert [row for row, token in enumerate(tokens) if token < 0] == [1, 5, 7, 9]
    count += len(tokens)

    # Edited logits: most are ruled out, and their rows are padded.
    rulings = [Ruling(allowed=Mask.of(range(row, 150, 9 + row), 150)) for row in range(26)]
    rulings[0].bias = Bias(np.array([9]), np.array([100.0]))
    edited = Editor(CPU, 150).edited(logits.bfloat16(), rulings)
    tokens = triton_kernel.pick(edited, options, table).tolist()
    assert tokens == reference.pick(edited, options, table).tolist()
    assert tokens[0] == 9
    assert all(tokens[row] in rulings[row].allowed for row in range(12, 26))
    print(f"{count + len(tokens)} tokens agree")


if __name__ == "__main__":
    with np.errstate(all="ignore"):  # the interpreter is numpy, and infinities are meant
        main()
