"""The sampler's Triton kernel without a GPU: run by Triton's interpreter, and compiled for CUDA.

Triton chooses between the two as it is imported, so each runs in a process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import triton

from tests.queued.gpu import CUDA, doubled_gpu
from tests.workers.sampling.support import batch, released, sample
from workers.sampling import Sampler


def run(module, **environment):
    return subprocess.run(
        [sys.executable, "-m", f"tests.integration.{module}"],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=240,
    ).stdout.splitlines()


def test_the_interpreted_kernel_draws_the_released_tokens():
    assert run("triton_interpret", TRITON_INTERPRET="1") == ["100 tokens agree"]


def test_it_compiles_for_an_h100_and_once_for_all_batches(tmp_path):
    compiled = run("triton_compile", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert compiled == ["survey", "decide"]


def test_a_launch_that_cannot_be_built_leaves_the_work_to_torch(monkeypatch):
    def without_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(triton.JITFunction, "run", without_compiler)
    logits, sequences = batch(3)
    with doubled_gpu():
        sampler = Sampler(CUDA, logits.shape[1], len(logits))
        line = sampler.warm_up(logits.dtype)
        assert sample(logits.to(CUDA), sequences, sampler).token_ids == released(3)
    assert line.startswith("warning: ")
    assert line.endswith("Triton kernel: RuntimeError: Failed to find C compiler.")
