"""How long one client's request makes the gateway's others wait, and what memory it takes.

Waits are in the gateway's CPU time, over all its threads. BENCH_LOADS picks loads by a pattern.
"""

import asyncio
import ctypes
import gc
import os
import re
import resource
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure, amount, rounds
from benchmarks.gateway_loads import CONTEXTS, LOADS, SHORT, Load, completion
from tests.checkpoints import tiny_checkpoint
from tests.daemon import run_daemon
from tests.stepring.gateway.support import TEMPLATE, run_gateway

MIB = 1 << 20
MOST_WAIT_MS = 200
MEMORY_CAP = 768 * MIB  # on top of what it has when it is idle
TIMEOUT = 240
MOODY_TEMPLATE = (
    "{% if error %}{{ raise_exception(error) }}{% endif %}"
    "{% if slow %}{% for m in messages %}"
    "{% set users = messages | selectattr('role', 'eq', 'user') | list %}"
    "{% endfor %}{% endif %}"
) + TEMPLATE


def figures() -> Iterator[Figure]:
    with _daemons() as targets:
        for name, make in LOADS.items():
            for scale in (1, 10) if re.search(os.environ.get("BENCH_LOADS", ""), name) else ():
                with _gateway(targets, scale) as gateway:
                    idle = _status(gateway, "VmRSS")
                    waits, answer_bytes = asyncio.run(_endure(gateway, make(scale)))
                    growth = _status(gateway, "VmHWM") - idle
                label = f"{name}, {scale}x:"
                for who, seconds in waits.items():
                    yield amount(f"{label} {who}", [1e3 * seconds], "ms", at_most=MOST_WAIT_MS)
                measure = f"{label} memory, for an answer of {answer_bytes / MIB:.0f} MiB"
                yield amount(measure, [growth / MIB], "MiB")


def streaming() -> Iterator[Figure]:
    """The gateway's CPU time for each token of plain streams."""
    with _daemons() as targets, _gateway(targets, 1) as gateway:
        for streams, tokens in (1, 500), (16, 200), (256, 50):
            load = completion(200, stream=True, max_tokens=tokens, load={"copies": streams})
            costs = []
            for _ in range(rounds(5)):
                before = gateway.cpu_time()
                asyncio.run(_send(gateway, load, _wire(load)))
                costs.append(1e6 * (gateway.cpu_time() - before) / (streams * tokens))
            yield amount(f"gateway's CPU for a token, {streams} streams", costs, "us")


@contextmanager
def _daemons() -> Iterator[list[str]]:
    with ExitStack() as stack:
        addresses = []
        for name, context in CONTEXTS.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            tiny_checkpoint(folder, "llama", max_position_embeddings=context)
            (folder / "chat_template.jinja").write_text(MOODY_TEMPLATE)
            (folder / "tokenizer_config.json").write_text(
                '{"tokenizer_class": "TokenizersBackend"}'
            )
            daemon = run_daemon(
                folder,
                model_name=name,
                backend="tests.stepring.gateway.doubles:ScoringBackend",
                backend_options={"step_seconds": 0.002},
                kv_blocks=40_000,
            )
            addresses.append(stack.enter_context(daemon).address)
        yield addresses


@contextmanager
def _gateway(targets: list[str], scale: int) -> Iterator[Any]:
    """A fresh one, since a process keeps memory that it has freed."""
    with run_gateway(targets, flags=["--max-body-bytes", 4 * MIB * scale]) as gateway:
        pid, clock = gateway.process.pid, ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
        gateway.cpu_time = lambda: time.clock_gettime(clock.value)
        for model in CONTEXTS:
            gateway.chat([{"role": "user", "content": "a"}], 1, model=model)
        # Time in which it runs, and this process or a daemon cannot, would count as a wait.
        for thread in Path(f"/proc/{pid}/task").iterdir():
            os.setpriority(os.PRIO_PROCESS, int(thread.name), os.nice(0) + 5)
        cap = _status(gateway, "VmData") + MEMORY_CAP
        resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))
        gc.freeze()  # as would a collection here that scanned torch and transformers
        yield gateway


def _status(gateway: Any, field: str) -> int:
    text = Path(f"/proc/{gateway.process.pid}/status").read_text()
    return 1024 * int(text.partition(f"{field}:")[2].split()[0])


async def _endure(gateway: Any, load: Load) -> tuple[dict[str, float], int]:
    """The longest waits of two other clients while it is served, and the size of its answers."""
    wire, tokens = _wire(load), 0
    waits = {"/health waits": 0.0, "a stream waits": 0.0}
    last = dict.fromkeys(waits, gateway.cpu_time())

    def served(who: str) -> None:
        now = gateway.cpu_time()
        waits[who], last[who] = max(waits[who], now - last[who]), now

    async def ask_for_health() -> None:
        async with _connection(gateway) as (reader, writer):
            while True:
                last["/health waits"] = gateway.cpu_time()
                writer.write(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")
                if not (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200"):
                    raise RuntimeError("/health failed")
                served("/health waits")
                await asyncio.sleep(0.01)

    async def read_streams() -> None:
        nonlocal tokens
        stream = completion(200, stream=True, max_tokens=CONTEXTS[SHORT] - 1)
        while True:
            async with _connection(gateway) as (reader, writer):
                writer.write(_wire(stream))
                await reader.readuntil(b"data: ")
                last["a stream waits"] = gateway.cpu_time()
                while data := await reader.read(MIB):
                    tokens += data.count(b"data: ")
                    served("a stream waits")

    async with asyncio.timeout(TIMEOUT), asyncio.TaskGroup() as group:
        others = [group.create_task(each()) for each in (ask_for_health, read_streams)]
        await _until(lambda: tokens)
        # On a loop of its own, or its many connections would be what the others wait for.
        sending = _send(gateway, load, wire, lambda: tokens > load.unread_tokens)
        answer_bytes = await asyncio.to_thread(asyncio.run, sending)
        then = tokens
        await _until(lambda: tokens > then + 20)  # it may still be freeing what it used
        for each in others:
            each.cancel()
    return waits, answer_bytes


async def _send(
    gateway: Any, load: Load, wire: bytes, may_read: Callable[[], object] = lambda: True
) -> int:
    async def send_one() -> int:
        async with _connection(gateway) as (reader, writer):
            for start in range(0, len(wire), MIB // 4):
                writer.write(wire[start : start + MIB // 4])
                await writer.drain()
            await _until(may_read)
            end = data = await reader.readuntil(b"\r\n\r\n")
            if int(data.split()[1]) not in load.statuses:
                raise RuntimeError(f"unexpected answer: {data + await reader.read(1000)!r}")
            size = 0
            while data := await reader.read(MIB):
                size, end = size + len(data), (end + data[-20:])[-20:]
            if not re.search(rb'((}|"|null)}(\r\n0)?|DONE]\n\n\r\n0)\s*$', end):
                raise RuntimeError(f"the answer ends in {end!r}")
            return size

    async with asyncio.timeout(TIMEOUT):
        return sum(await asyncio.gather(*(send_one() for _ in range(load.copies))))


def _wire(load: Load) -> bytes:
    head, body = f"POST {load.path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n", load.body
    if not (size := load.chunk_bytes):
        return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
    chunks = [*(body[at : at + size] for at in range(0, len(body), size)), b""]
    body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
    return f"{head}Transfer-Encoding: chunked\r\n\r\n".encode() + body


@asynccontextmanager
async def _connection(
    gateway: Any,
) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
    reader, writer = await asyncio.open_connection(*gateway.address.split(":"))
    try:
        yield reader, writer
    finally:
        writer.close()


async def _until(condition: Callable[[], object]) -> None:
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)
