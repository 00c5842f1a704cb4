"""A program: compiles the sampler's launches for an H100, with a stand-in for its absent driver.

It prints each binary that Triton had to make, for logits of several layouts.
"""

from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.workers.sampling.support import sequence
from workers.sampling import triton_kernel
from workers.sampling.options import pack

VOCAB = 151_936


def main():
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    binaries = {}

    def compile_only(kernel, grid, *arguments, **options):
        binary = kernel.warmup(*arguments, grid=grid, **options)
        binaries[binary.hash] = binary

    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(compile_only, kernel, grid)
    for rows, start, padding in (9, 0, 0), (1, 0, 64), (16, 1, 2):
        logits = torch.empty(rows, VOCAB + padding, dtype=torch.bfloat16)[:, start : start + VOCAB]
        options = pack([sequence([0])] * rows, [-1] * rows, VOCAB)
        triton_kernel.pick(logits, options, torch.empty(1, 1))
    for binary in binaries.values():
        assert binary.asm["cubin"]
        print(binary.name)


if __name__ == "__main__":
    main()
