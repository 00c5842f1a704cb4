"""A pull between two daemons, against the transport alone between two processes.

Each transport runs in a network namespace of its own, since Mooncake listens on every interface.
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from benchmarks.figures import Figure, ratio, rounds
from stepring.v1 import executor_pb2 as pb
from stepring.v1.transfer_pb2 import PullItem
from tests.checkpoints import tiny_checkpoint
from tests.daemon import prefill as prefill_step
from tests.executor.transfer.support import run_all
from workers.transfer.plan import CHUNK_BYTES

# A token's KV takes 128 KiB, as Llama-3-8B's does, so the usual prompt takes 128 MiB.
SHAPE = {
    "num_hidden_layers": 16,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
USUAL_TOKENS, LARGE_TOKENS, BLOCK_SIZE = 1024, 10240, 16
USUAL_BYTES = USUAL_TOKENS << 17
ROUNDS = 15
TIMEOUT = 600
GRPC_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def figures() -> Iterator[Figure]:
    for transport in "grpc", "mooncake":
        found = _measure_apart(transport)
        ours, bare, large, usual = found.items()
        yield ratio(f"a pull / bare {transport}", ours, bare, "GB/s", at_least=0.9)
        measure = f"workers' peak memory, {transport} pull of 10x the size / usual"
        yield ratio(measure, large, usual, "MiB", at_most=1.1)


def _measure_apart(transport: str) -> dict[str, list[float]]:
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", __name__, transport]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=TIMEOUT)
    return json.loads(done.stdout.splitlines()[-1])


def _measure(transport: str) -> dict[str, list[float]]:
    blocks = LARGE_TOKENS // BLOCK_SIZE
    both = {
        "kv_transport": transport,
        "insecure": True,
        "kv_blocks": blocks,
        "max_model_len": 16384,
    }
    both |= {"env": {"OMP_NUM_THREADS": "1"}}  # a core for each side
    with (
        tempfile.TemporaryDirectory() as folder,
        _bare(transport) as bare,
        run_all(
            tiny_checkpoint(Path(folder), "llama", max_position_embeddings=16384, **SHAPE),
            both | {"role": "prefill"},
            both | {"role": "decode"},
        ) as (prefill, decode),
        prefill.client.open() as source,
        decode.client.open() as target,
    ):
        decode.client.link(prefill.address)
        for stream in source, target:  # a page of the cache takes memory once it is written
            first = pb.NewSequence(token_ids=range(BLOCK_SIZE), block_ids=[0])
            stream.run(prefill_step(first))
            stream.run(pb.Step(copy={"sources": [0] * (blocks - 1), "targets": range(1, blocks)}))

        def pull(tokens: int) -> float:
            block_ids = range(tokens // BLOCK_SIZE)
            source.send(pb.Export(tokens=tokens, block_ids=block_ids))
            handle = source.receive().handle
            item = PullItem(
                peer=prefill.address, handle=handle, end_token=tokens, block_ids=block_ids
            )
            started = time.perf_counter()
            (result,) = decode.client.pull(target.epoch, [item])
            if result.HasField("error"):
                raise RuntimeError(result.error.message)
            return result.bytes / (time.perf_counter() - started) / 1e9

        def peak_mib(tokens: int) -> float:
            """Beside the caches, which are the same whatever is pulled."""
            workers = [Path(f"/proc/{each.worker_pids[0]}") for each in (prefill, decode)]
            for worker in workers:
                (worker / "clear_refs").write_text("5")
            pull(tokens)
            peaks = (re.findall(r"VmHWM:\s*(\d+)", (w / "status").read_text())[0] for w in workers)
            return sum(int(kib) / 1024 - LARGE_TOKENS / 8 for kib in peaks)

        _, *rates = [(pull(USUAL_TOKENS), bare()) for _ in range(1 + rounds(ROUNDS))]
        ours, theirs = map(list, zip(*rates, strict=True))
        usual, large = peak_mib(USUAL_TOKENS), peak_mib(LARGE_TOKENS)
        return {"pull": ours, "bare": theirs, "large": [large], "usual": [usual]}


@contextmanager
def _bare(transport: str) -> Iterator[Callable[[], float]]:
    """Gives a function that moves as many bytes in the same chunks, and returns the GB/s."""
    serve, connect = {
        "grpc": (_serve_grpc, _grpc_reader),
        "mooncake": (_serve_mooncake, _mooncake_reader),
    }[transport]
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    try:
        if not ours.poll(TIMEOUT):
            raise TimeoutError("the bare server did not start")
        read = connect(*ours.recv())

        def timed() -> float:
            started = time.perf_counter()
            read()
            return USUAL_BYTES / (time.perf_counter() - started) / 1e9

        yield timed
    finally:
        server.kill()
        server.join(TIMEOUT)


def _serve_grpc(parent: Connection) -> None:
    chunks = [os.urandom(CHUNK_BYTES) for _ in range(USUAL_BYTES // CHUNK_BYTES)]
    method = grpc.unary_stream_rpc_method_handler(lambda *_: iter(chunks))
    handler = grpc.method_handlers_generic_handler("Bare", {"Read": method})
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    parent.send([port])
    parent.poll(TIMEOUT)


def _grpc_reader(port: int) -> Callable[[], object]:
    method = grpc.insecure_channel(f"127.0.0.1:{port}", GRPC_OPTIONS).unary_stream("/Bare/Read")
    return lambda: sum(map(len, method(b"", timeout=TIMEOUT)))


def _mooncake() -> tuple[Any, np.ndarray]:
    """With the settings that the workers give it."""
    os.environ |= {
        "MC_FORCE_TCP": "1",
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
        "MC_LOG_LEVEL": "ERROR",
    }
    from mooncake.engine import TransferEngine

    engine, memory = TransferEngine(), np.ones(USUAL_BYTES, np.uint8)
    if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") or engine.register_memory(
        memory.ctypes.data, USUAL_BYTES
    ):
        raise RuntimeError("Mooncake did not start")
    return engine, memory


def _serve_mooncake(parent: Connection) -> None:
    engine, memory = _mooncake()
    parent.send([f"127.0.0.1:{engine.get_rpc_port()}", memory.ctypes.data])
    parent.poll(TIMEOUT)


def _mooncake_reader(segment: str, address: int) -> Callable[[], object]:
    engine, memory = _mooncake()

    def read() -> None:
        for at in range(0, USUAL_BYTES, CHUNK_BYTES):
            if engine.transfer_sync_read(
                segment, memory.ctypes.data + at, address + at, CHUNK_BYTES
            ):
                raise RuntimeError("Mooncake failed to read")

    return read


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=30)
    print(json.dumps(_measure(sys.argv[1])))
