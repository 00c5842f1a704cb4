"""A 1 KiB round trip between two processes: the ring, vLLM's MessageQueue and ZeroMQ.

Every contender runs the same loop in two fresh processes, each on a core of its own, with a
channel for each direction and a deadline on each call. This file is also their program, so it
imports a contender only where it is used: vLLM's interpreter need not have the ring.
"""

import contextlib
import dataclasses
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

MESSAGE_BYTES = 1024
WARM_UP, ROUNDS = 1000, 5000
CAPACITY = 1 << 20
TIMEOUT = 60.0
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).resolve().parents[1]),
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}

# send(message, argument), recv(argument), and the argument: a timeout, or ZeroMQ's flags.
Channel = tuple[Callable[[bytes, Any], object], Callable[[Any], bytes], Any]


def measure(vllm_python: str) -> dict[str, float]:
    """One run's median round trip of each contender, in microseconds."""
    from shm import Ring

    results = {}
    for name in ("ring_spinning", "ring_asleep"):
        with Ring.create("ping", CAPACITY) as ping, Ring.create("pong", CAPACITY) as pong:
            links = [ping.fds, pong.fds]
            results[name] = _run_pair(sys.executable, name, links, [*ping.fds, *pong.fds])
    first, second = socket.socketpair()
    with first, second:
        fds = [first.fileno(), second.fileno()]
        results["vllm_message_queue"] = _run_pair(vllm_python, "vllm_message_queue", fds, fds)
    with tempfile.TemporaryDirectory() as folder:
        addresses = [f"ipc://{folder}/ping", f"ipc://{folder}/pong"]
        results["zeromq_ipc"] = _run_pair(sys.executable, "zeromq_ipc", addresses, [])
    return results


def _run_pair(python: str, name: str, links: Sequence[object], fds: Sequence[int]) -> float:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise RuntimeError("the ring benchmark needs two cores, and this process may use only one")
    with contextlib.ExitStack() as stack:
        sides = []
        for side in (0, 1):
            arguments = json.dumps([name, side, cores[side], links[side], links[1 - side]])
            process = subprocess.Popen(
                [python, "-P", __file__, arguments],
                pass_fds=fds,
                env=os.environ | ENVIRONMENT,
                stdout=subprocess.PIPE,
            )
            sides.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=5 * TIMEOUT)[0] for process in sides]
    if any(process.returncode for process in sides):
        raise RuntimeError(f"{name} failed under {python}; its error is above")
    return float(outputs[0].splitlines()[-1])  # vLLM logs to stdout


def _open_ring(outgoing: list[int], incoming: list[int], **options: Any) -> Channel:
    from shm import Reader, Ring, Writer

    writer = Writer(Ring.attach(outgoing), **options)
    return writer.send, Reader(Ring.attach(incoming), **options).recv, TIMEOUT


def _open_message_queue(side: int, own_socket: int) -> Channel:
    from vllm.distributed.device_communicators.shm_broadcast import Handle, MessageQueue

    writer = MessageQueue(n_reader=1, n_local_reader=1)
    with socket.socket(fileno=own_socket) as peer, peer.makefile("rw") as lines:
        peer.settimeout(TIMEOUT)
        print(json.dumps(dataclasses.asdict(writer.export_handle())), file=lines, flush=True)
        reader = MessageQueue.create_from_handle(Handle(**json.loads(lines.readline())), 0)
    for queue in (reader, writer) if side else (writer, reader):
        queue.wait_until_ready()
    return writer.enqueue, reader.dequeue, TIMEOUT


def _open_zeromq(outgoing: str, incoming: str) -> Channel:
    import zmq

    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
    context.sndtimeo = context.rcvtimeo = context.linger = int(TIMEOUT * 1000)
    writer, reader = context.socket(zmq.PUSH), context.socket(zmq.PULL)
    writer.connect(outgoing)
    reader.bind(incoming)
    return writer.send, reader.recv, 0


def _open(name: str, side: int, outgoing: Any, incoming: Any) -> Channel:
    match name:
        case "ring_spinning":
            return _open_ring(outgoing, incoming)
        case "ring_asleep":
            return _open_ring(outgoing, incoming, spin=0)
        case "vllm_message_queue":
            return _open_message_queue(side, outgoing)
        case _:
            return _open_zeromq(outgoing, incoming)


def _ping(channel: Channel) -> float:
    send, recv, argument = channel
    message, clock, times = os.urandom(MESSAGE_BYTES), time.perf_counter_ns, []
    for _ in range(WARM_UP + ROUNDS):
        started = clock()
        send(message, argument)
        reply = recv(argument)
        times.append(clock() - started)
        if reply != message:
            raise RuntimeError("the reply differs from the message")
    return statistics.median(times[WARM_UP:]) / 1000


def _echo(channel: Channel) -> None:
    send, recv, argument = channel
    for _ in range(WARM_UP + ROUNDS):
        send(recv(argument), argument)


def _sleeps() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _run_side(name: str, side: int, core: int, outgoing: Any, incoming: Any) -> None:
    os.sched_setaffinity(0, {core})
    channel = _open(name, side, outgoing, incoming)
    before = _sleeps()
    if side == 0:
        print(_ping(channel))
    else:
        _echo(channel)
    share = (_sleeps() - before) / (WARM_UP + ROUNDS)
    if name == "ring_asleep" and share < 0.9:
        sys.exit(f"ring_asleep slept for only {share:.0%} of its messages; use a quieter machine")


if __name__ == "__main__":
    _run_side(*json.loads(sys.argv[1]))
