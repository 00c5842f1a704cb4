"""Tokens/s of a Qwen3-VL with random weights, under the daemon and under vLLM's `mp` executor.

Each prompt has a PNG file of its own, which both sides decode and preprocess within the time.
"""

import asyncio
import random
import struct
import subprocess
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.held import Engine, Prompts
from benchmarks.machine import VLLM_PYTHON
from benchmarks.vllm_executor import Case, against_mp
from stepring import AsyncClient, Sampling, Scheduler

SIDE, TEXT_TOKENS = 320, 26  # with the image's 100 and its two marks, 128 tokens
PLACEHOLDER = [507, 509, 508]  # of tests/integration/image_support.py
# The text is SmolLM2-135M's size with 12 of its 30 layers, and the tower has 8M weights.
SHAPE = {
    "text": {
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 12,
        "num_attention_heads": 18,
        "num_key_value_heads": 6,
        "max_position_embeddings": 8192,
    },
    "vision": {"depth": 4, "hidden_size": 256, "intermediate_size": 1024, "out_hidden_size": 576},
    "preprocessor": {"size": {"shortest_edge": 64 * 64, "longest_edge": SIDE * SIDE}},
}
MAX_IMAGES = 1


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        # Only vLLM's environment has what a processor needs.
        make = "import pathlib; from tests.integration.image_support import tiny_qwen3_vl as make; "
        make += f"make(pathlib.Path({folder!r}), **{SHAPE!r})"
        subprocess.run([VLLM_PYTHON, "-c", make], cwd=Path(__file__).parents[1], check=True)
        yield from against_mp(
            Case(
                Path(folder),
                settings={"max_images": MAX_IMAGES},
                options={"limit_mm_per_prompt": {"image": MAX_IMAGES, "video": 0}},
                prompt=lambda choose: [choose.getrandbits(32), *_text(choose)],
                client=_through_daemon,
                program="benchmarks.images_engine",
            )
        )


def unpacked(prompt: list[int]) -> tuple[list[int], bytes]:
    """A prompt travels as its image's seed, and then its text."""
    seed, *text = prompt
    choose = random.Random(seed)
    rows = b"".join(b"\0" + choose.randbytes(3 * SIDE) for _ in range(SIDE))
    header = struct.pack(">IIBBBBB", SIDE, SIDE, 8, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    body = (struct.pack(f">I{len(it)}sI", len(it) - 4, it, zlib.crc32(it)) for it in chunks)
    return [*PLACEHOLDER, *text], b"\x89PNG\r\n\x1a\n" + b"".join(body)


def _text(choose: random.Random) -> list[int]:
    return choose.choices(range(500), k=TEXT_TOKENS)


def _through_daemon(address: str) -> Engine:
    async def complete(scheduler: Scheduler, ids: list[int], file: bytes, count: int) -> list[int]:
        outputs = scheduler.generate(
            ids, Sampling(max_tokens=count), ignore_eos=True, images=[file]
        )
        return [token async for output in outputs for token in output.token_ids]

    async def run(prompts: Prompts, count: int) -> tuple[float, list[list[int]]]:
        requests = list(map(unpacked, prompts))
        async with (
            AsyncClient(address) as client,
            Scheduler(client, prefix_caching=False) as scheduler,
        ):
            started = time.perf_counter()
            tokens = await asyncio.gather(*(complete(scheduler, *each, count) for each in requests))
            return time.perf_counter() - started, tokens

    return lambda prompts, count: asyncio.run(run(prompts, count))
