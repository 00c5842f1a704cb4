"""An engine that another Python holds, and that runs a job for each line on a socket.

Both sides are here, and need only the standard library.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

TIMEOUT = 1800  # vLLM compiles for minutes at its first start

Prompts = list[list[int]]
# Runs prompts together for so many greedy tokens each. Gives the seconds taken and the tokens.
Engine = Callable[[Prompts, int], tuple[float, list[list[int]]]]


@contextlib.contextmanager
def held(
    python: Path, module: str, *arguments: object, environment: Mapping[str, str] | None = None
) -> Iterator[Engine]:
    """The module's program takes a socket's descriptor and the arguments, and calls `serve`."""
    near, far = socket.socketpair()
    near.settimeout(TIMEOUT)
    with far:
        process = subprocess.Popen(
            [python, "-m", module, *map(str, (far.fileno(), *arguments))],
            cwd=Path(__file__).parents[1],
            env={**os.environ, **(environment or {})},
            pass_fds=[far.fileno()],
            stdout=sys.stderr,
            start_new_session=True,
        )
    try:
        with near, near.makefile("rw") as lines:

            def run(prompts: Prompts, count: int) -> tuple[float, list[list[int]]]:
                with contextlib.suppress(ConnectionError):
                    print(json.dumps([prompts, count]), file=lines, flush=True)
                    if answer := lines.readline():
                        return tuple(json.loads(answer))
                raise RuntimeError(f"{module} failed under {python}; its error is above")

            run([[0]], 1)  # returns once the engine has loaded
            yield run
        process.wait(60)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(60)


def serve(fd: str, engine: Engine) -> None:
    with socket.socket(fileno=int(fd)) as peer, peer.makefile("rw") as lines:
        for prompts, count in map(json.loads, lines):
            print(json.dumps(engine(prompts, count)), file=lines, flush=True)
