"""The program at each end of a round trip, which is the same loop for every contender.

It reads a job from each line of its input, and prints what it measured. A contender is imported
only where it is used: vLLM's interpreter need not have the ring.
"""

import dataclasses
import json
import os
import resource
import socket
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

TIMEOUT = 60.0

# send(message, argument), recv(argument), and the argument: a timeout, or ZeroMQ's flags.
Channel = tuple[Callable[[bytes, Any], object], Callable[[Any], bytes], Any]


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


def _ping(channel: Channel, size: int, count: int, pause: float) -> float:
    """The median in microseconds. The first fifth only warms up."""
    send, recv, argument = channel
    message, clock, times = os.urandom(size), time.perf_counter_ns, []
    for _ in range(count):
        if pause:
            time.sleep(pause)
        started = clock()
        send(message, argument)
        reply = recv(argument)
        times.append(clock() - started)
        if reply != message:
            raise RuntimeError("the reply differs from the message")
    return statistics.median(times[count // 5 :]) / 1000


def _echo(channel: Channel, size: int, count: int, pause: float) -> None:
    send, recv, argument = channel
    for _ in range(count):
        send(recv(argument), argument)


def _usage() -> tuple[float, float, int]:
    sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    return time.perf_counter(), time.process_time(), sleeps


def _run_side(name: str, side: int, core: int, outgoing: Any, incoming: Any) -> None:
    os.sched_setaffinity(0, {core})
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout
    channel = _open(name, side, outgoing, incoming)
    for size, count, pause in map(json.loads, sys.stdin):
        before = _usage()
        us = (_echo if side else _ping)(channel, size, count, pause)
        seconds, cpu, sleeps = (now - then for now, then in zip(_usage(), before, strict=True))
        found = {"us": us, "cpu_share": cpu / seconds, "sleep_share": sleeps / count}
        print(json.dumps(found), file=answers, flush=True)


if __name__ == "__main__":
    _run_side(*json.loads(sys.argv[1]))
