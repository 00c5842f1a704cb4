import contextlib
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from shm import Ring

PRELUDE = """\
import os, signal, sys
from shm import *
ring = Ring.attach([int(fd) for fd in sys.argv[1:]])
def hang():
    print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def make_ring():
    with contextlib.ExitStack() as stack:
        yield lambda capacity=1024, readers=1: stack.enter_context(
            Ring.create("test", capacity, readers)
        )


@pytest.fixture
def spawn():
    """Runs code in a child that has attached `ring`. If the code calls hang(), waits for that."""
    with contextlib.ExitStack() as stack:

        def start(ring, code):
            child = subprocess.Popen(
                [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *map(str, ring.fds)],
                pass_fds=ring.fds,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=Path(__file__).parents[2],
            )
            stack.enter_context(child)
            stack.callback(child.kill)
            if "hang()" in code:
                assert child.stdout.readline() == "ready\n"
            return child

        yield start
