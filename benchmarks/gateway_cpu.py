"""CPU time of the gateway and of `vllm serve`'s API process, for the same 500 streamed chats.

Each stands before a daemon with SmolLM2's tokenizer and a device that takes no CPU, and has its
metrics and its log of requests on. Neither process holds its scheduler. A server that is behind
joins tokens into one chunk, so the steps are slow enough for both, and chunks are counted too.
"""

import asyncio
import ctypes
import json
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import uvloop

from benchmarks import machine
from benchmarks.device.servers import answers_http, running
from benchmarks.figures import Figure, amount, ratio, rounds
from tests.checkpoints import smollm2
from tests.daemon import free_address, run_daemon
from tests.executor.metrics.support import get
from tests.stepring.gateway.support import NAME, run_gateway

STREAMS, TOKENS, STEP_SECONDS = 500, 80, 0.1
ROUNDS, TIMEOUT, TARGET = 5, 120, 0.5
POLL_SECONDS, IDLE_SHARE = 0.5, 0.05
OURS, THEIRS = "gateway", "vllm serve"
VLLM_LOG = machine.ROOT / "build/bench/vllm-serve.log"
MEASURES = {
    "for a token": lambda each: each.cpu / each.tokens,
    "for a chunk": lambda each: each.cpu / each.chunks,
    "for a chunk, while no stream starts or ends": lambda each: each.steady_cpu_for_a_chunk,
}


@dataclass(frozen=True)
class Front:
    address: str
    pid: int
    gate: Path  # its device waits while this file exists

    def cpu_seconds(self) -> float:
        """Of all its threads, and none of its children."""
        clock = ctypes.c_int()
        ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock))
        return time.clock_gettime(clock.value)

    def counted_tokens(self) -> float:
        found = re.findall(r"^vllm:generation_tokens_total.* (\S+)$", get(self.address)[1], re.M)
        return sum(map(float, found))


@dataclass
class Round:
    front: Front
    cpu: float = 0
    tokens: int = 0
    chunks: int = 0
    begun: int = 0
    # The CPU time and the chunks when the last stream began, and when the first ended.
    marks: list[tuple[float, int]] = field(default_factory=list)

    @property
    def steady_cpu_for_a_chunk(self) -> float:
        if len(self.marks) < 2:
            raise RuntimeError(f"the {STREAMS} streams never ran all at once")
        (cpu, chunks), (later_cpu, later_chunks) = self.marks
        return (later_cpu - cpu) / (later_chunks - chunks)

    def mark(self) -> None:
        self.marks.append((self.front.cpu_seconds(), self.chunks))


def figures() -> Iterator[Figure]:
    with ExitStack() as stack:
        fronts = {THEIRS: stack.enter_context(_vllm_serve()), OURS: stack.enter_context(gateway())}
        found: dict[str, list[Round]] = {name: [] for name in fronts}
        for front in fronts.values():
            run_round(front, tokens=2)
        for _ in range(rounds(ROUNDS)):
            for name, front in fronts.items():
                found[name].append(run_round(front, TOKENS))
    for measure, of in MEASURES.items():
        over, under = ((name, [1e6 * of(each) for each in found[name]]) for name in (OURS, THEIRS))
        yield ratio(f"CPU {measure}, {OURS} / {THEIRS}", over, under, "us", at_most=TARGET)
    for name, runs in found.items():
        yield amount(f"tokens in a chunk, {name}", [r.tokens / r.chunks for r in runs], "tokens")


def run_round(front: Front, tokens: int) -> Round:
    async def run() -> None:
        async with asyncio.timeout(TIMEOUT):
            streams = (_stream(round_, number, tokens) for number in range(STREAMS))
            await asyncio.gather(_hold_until_all_are_in(front), *streams)

    round_, counted, before = Round(front), front.counted_tokens(), front.cpu_seconds()
    uvloop.run(run())
    counted = front.counted_tokens() - counted
    round_.cpu = front.cpu_seconds() - before
    if not round_.tokens == counted == STREAMS * tokens:
        raise RuntimeError(f"{round_.tokens} tokens came, and the metrics have {counted:g}")
    return round_


async def _hold_until_all_are_in(front: Front) -> None:
    """While it streams, vLLM takes requests so slowly that the first would end before the last."""
    front.gate.touch()
    before = 0.0
    while (now := front.cpu_seconds()) - before > IDLE_SHARE * POLL_SECONDS:
        before = now
        await asyncio.sleep(POLL_SECONDS)
    front.gate.unlink()


async def _stream(round_: Round, number: int, tokens: int) -> None:
    messages = [{"role": "user", "content": f"Tell me story number {number}."}]
    options = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
    body = json.dumps(
        {"model": NAME, "messages": messages, "max_tokens": tokens, "stream": True, **options}
    )
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    reader, writer = await asyncio.open_connection(*round_.front.address.split(":"))
    try:
        writer.write((head + body).encode())
        answer = await reader.readuntil(b"data: ")
        round_.begun += 1
        if round_.begun == STREAMS:
            round_.mark()
        while data := await reader.read(1 << 16):
            round_.chunks += data.count(b'"delta"')
            answer = answer[-1000:] + data
    finally:
        writer.close()
    if len(round_.marks) == 1 and not round_.tokens:
        round_.mark()
    if not (usage := re.search(rb'"completion_tokens":(\d+)', answer)):
        raise RuntimeError(f"a stream ends in {answer!r}")
    round_.tokens += int(usage[1])


@contextmanager
def _daemon() -> Iterator[tuple[str, Path]]:
    """Its address and its gate."""
    with (
        tempfile.TemporaryDirectory() as folder,
        run_daemon(
            smollm2(),
            model_name=NAME,
            backend="tests.stepring.gateway.doubles:WordyBackend",
            backend_options={"step_seconds": STEP_SECONDS, "gate": f"{folder}/gate"},
            kv_blocks=16 * STREAMS,
            max_step_sequences=STREAMS,
            max_step_tokens=64 * STREAMS,
        ) as daemon,
    ):
        yield daemon.address, Path(folder, "gate")


@contextmanager
def gateway() -> Iterator[Front]:
    with _daemon() as (target, gate), run_gateway([target]) as api:
        yield Front(api.address, api.process.pid, gate)


@contextmanager
def _vllm_serve() -> Iterator[Front]:
    address = free_address()
    host, port = address.split(":")
    command = [machine.VLLM_PYTHON.with_name("vllm"), "serve", smollm2(), "--host", host]
    command += ["--port", port, "--served-model-name", NAME, "--max-num-seqs", str(STREAMS)]
    command += ["--max-num-batched-tokens", str(64 * STREAMS)]
    command += ["--distributed-executor-backend", "stepring.vllm.RemoteExecutor"]
    with _daemon() as (target, gate):
        variables = {"STEPRING_TARGET": target, "HF_HUB_OFFLINE": "1"}
        variables |= machine.VLLM_OFF_THE_NETWORK
        with running(command, variables, VLLM_LOG, partial(answers_http, address)) as pid:
            yield Front(address, pid, gate)
