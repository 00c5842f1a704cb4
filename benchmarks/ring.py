"""Round trips between two processes: the ring, vLLM's MessageQueue and ZeroMQ.

Every contender has two processes, each on a core of its own, with a channel for each direction and
a deadline on each call. They stay up, and block on their input while it is another's turn.
"""

import json
import os
import select
import socket
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks import ring_ends
from benchmarks.figures import Figure, amount, ratio, rounds
from benchmarks.machine import CORES, ROOT, VLLM_ENVIRONMENT, VLLM_PYTHON
from executor.transport.outlets import CALL_BYTES
from shm import Ring

ROUNDS = 7
# The bytes in a message, and the messages in a round.
SIZES = {"1 KiB": (1 << 10, 3000), "64 KiB": (64 << 10, 1000), "1 MiB": (1 << 20, 150)}
SPINNING_TARGETS, ASLEEP_TARGETS = {"1 KiB": 20, "1 MiB": 3}, {"1 KiB": 4}
PACED_MESSAGES, PACE = 12, 0.05
TIMEOUT = 300
SPINNING, ASLEEP, QUEUE, ZEROMQ = "ring_spinning", "ring_asleep", "vllm_message_queue", "zeromq_ipc"
LABELS = {SPINNING: "ring", ASLEEP: "sleeping ring", QUEUE: "MessageQueue", ZEROMQ: "ZeroMQ"}

# Sends so many messages of a size, with a pause before each. Gives what each end measured.
Pair = Callable[[int, int, float], list[dict[str, float]]]


def figures() -> Iterator[Figure]:
    us, percent, slept = defaultdict(list), defaultdict(list), []
    with ExitStack() as stack:
        pairs = _start_pairs(stack)
        for pair in pairs.values():
            pair(1 << 20, 20, 0)  # touches every page that the rounds will use
        for _ in range(rounds(ROUNDS)):
            for size, (length, count) in SIZES.items():
                for name, pair in pairs.items():
                    ends = pair(length, count, 0)
                    us[name, size].append(ends[0]["us"])
                    if (name, size) == (ASLEEP, "1 KiB"):
                        slept.append(min(end["sleep_share"] for end in ends))
            for name in SPINNING, QUEUE:
                ends = pairs[name](1 << 10, PACED_MESSAGES, PACE)
                percent[name].append(100 * sum(end["cpu_share"] for end in ends))

    for peer, ours, targets in (
        (QUEUE, SPINNING, SPINNING_TARGETS),
        (ZEROMQ, ASLEEP, ASLEEP_TARGETS),
    ):
        for size in SIZES:
            slow, fast = ((LABELS[name], us[name, size]) for name in (peer, ours))
            measure = f"{size} round trip, {LABELS[peer]} / {LABELS[ours]}"
            yield ratio(measure, slow, fast, "us", at_least=targets.get(size))
    for name, most in (SPINNING, 2), (QUEUE, None):
        measure = f"CPU of both ends at one message per 50 ms, {LABELS[name]}"
        yield amount(measure, percent[name], "% of a core", at_most=most)
    if (share := statistics.median(slept)) < 0.9:
        raise RuntimeError(f"the sleeping ring slept for {share:.0%} of its messages, not for all")


def _start_pairs(stack: ExitStack) -> dict[str, Pair]:
    if len(CORES) < 2:
        raise RuntimeError("the ring benchmark needs two cores, and this process may use only one")
    pairs = {}
    for name in SPINNING, ASLEEP:
        size = CALL_BYTES["step"]
        with Ring.create("ping", size) as ping, Ring.create("pong", size) as pong:
            links, fds = [ping.fds, pong.fds], [*ping.fds, *pong.fds]
            pairs[name] = _start_pair(stack, sys.executable, name, links, fds)
    first, second = socket.socketpair()
    with first, second:
        fds = [first.fileno(), second.fileno()]
        pairs[QUEUE] = _start_pair(stack, VLLM_PYTHON, QUEUE, fds, fds)
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    addresses = [f"ipc://{folder}/ping", f"ipc://{folder}/pong"]
    return pairs | {ZEROMQ: _start_pair(stack, sys.executable, ZEROMQ, addresses, [])}


def _start_pair(
    stack: ExitStack, python: Path | str, name: str, links: Sequence[object], fds: Sequence[int]
) -> Pair:
    sides = []
    for side in 0, 1:
        arguments = json.dumps([name, side, CORES[side], links[side], links[1 - side]])
        process = subprocess.Popen(
            [python, "-P", ring_ends.__file__, arguments],
            pass_fds=fds,
            env=os.environ | VLLM_ENVIRONMENT | {"PYTHONPATH": str(ROOT)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        sides.append(stack.enter_context(process))
        stack.callback(_end, process)

    def run(size: int, count: int, pause: float) -> list[dict[str, float]]:
        for process in reversed(sides):
            print(json.dumps([size, count, pause]), file=process.stdin, flush=True)
        lines = [
            each.stdout.readline() if select.select([each.stdout], [], [], TIMEOUT)[0] else ""
            for each in sides
        ]
        if not all(lines):
            raise RuntimeError(f"{name} failed under {python}; its error is above")
        return [json.loads(line) for line in lines]

    return run


def _end(process: subprocess.Popen[str]) -> None:
    """Gently at first, since a MessageQueue has to remove its own shared memory."""
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=10)
    process.kill()
