"""The swap space, and moves of blocks."""

import random
from types import SimpleNamespace

import pytest
import torch

from stepring.v1.executor_pb2 import KvInfo, Limits, Step
from stepring.v1.worker_pb2 import Spec
from tests.queued.gpu import CUDA, doubled_gpu
from tests.workers.backends.torch import driver
from workers.backends.vllm.blocks import KvBlocks
from workers.engine import swap
from workers.placement import Placement

DEVICE_BLOCKS = 6


def around(blocks, device_type):
    return SimpleNamespace(
        spec=Spec(device=device_type),
        placement=Placement(0, 1, 0, 1, 0),
        read_blocks=blocks.read,
        write_blocks=blocks.write,
    )


def pairs(rng, sources, targets):
    chosen = rng.sample(targets, rng.randint(0, len(targets)))
    return {"sources": rng.choices(sources, k=len(chosen)), "targets": chosen}


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize("host_blocks", [1, 7, 13])
def test_moves_agree_with_lists_of_blocks(monkeypatch, place, host_blocks):
    """A step takes several chunks."""
    monkeypatch.setattr(swap, "CHUNK_BYTES", 4 * 24)
    rng, on_device, on_host = random.Random(host_blocks), range(DEVICE_BLOCKS), range(host_blocks)
    with doubled_gpu():
        parts = [torch.zeros(DEVICE_BLOCKS + 1, 3, device=place) for _ in "kv"]
        blocks = KvBlocks([parts], DEVICE_BLOCKS)
        kv = KvInfo(host_blocks=host_blocks, layout={"block_bytes": blocks.block_bytes})
        mover = swap.BlockMover(around(blocks, place), kv)
        mover.move(Step(swap_out={"sources": [0] * host_blocks, "targets": on_host}))
        host = [[0] * 24] * host_blocks
        for _ in range(20):
            expected = [list(rng.randbytes(24)) for _ in on_device]
            blocks.write(on_device, torch.tensor(expected, dtype=torch.uint8))
            step = Step(
                swap_out=pairs(rng, on_device, on_host),
                swap_in=pairs(rng, on_host, on_device),
                copy=pairs(rng, on_device[:2], on_device[2:]),
            )
            mover.move(step)
            for moves, sources, targets in (
                (step.swap_out, expected, host),
                (step.swap_in, host, expected),
                (step.copy, expected, expected),
            ):
                for source, target in zip(moves.sources, moves.targets, strict=True):
                    targets[target] = sources[source]
            assert blocks.read(on_device).tolist() == expected


@pytest.mark.parametrize("kind", ["torch", "vllm"])
def test_moves_do_not_make_the_host_wait(tiny_llama, kind):
    with doubled_gpu() as gpu:
        if kind == "torch":
            limits = Limits(max_step_tokens=8, max_step_sequences=1)
            backend = driver.start(tiny_llama, DEVICE_BLOCKS, device="cuda", limits=limits)
        else:
            parts = [torch.zeros(DEVICE_BLOCKS + 1, 3, device=CUDA) for _ in "kv"]
            backend = around(KvBlocks([parts], DEVICE_BLOCKS), "cuda")
        layout = {"block_bytes": backend.read_blocks([0]).nbytes}
        mover = swap.BlockMover(backend, KvInfo(host_blocks=5, layout=layout))
        gpu.events.clear()
        moves = {"sources": [0, 1], "targets": [4, 2]}
        mover.move(Step(swap_out=moves, swap_in=moves, copy=moves))
    assert set(gpu.events) == {"launch"}
