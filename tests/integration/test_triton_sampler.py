"""The sampler's Triton kernel without a GPU: run by Triton's interpreter, and compiled for CUDA.

Triton chooses between the two as it is imported, so each runs in a process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path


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
    assert run("triton_interpret", TRITON_INTERPRET="1") == ["74 tokens agree"]


def test_it_compiles_for_an_h100_and_once_for_all_batches(tmp_path):
    compiled = run("triton_compile", TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert compiled == ["survey", "decide"]
