"""KvBlocks: their layout, moving them, and what they held before."""

import psutil
import pytest
import torch

from tests.checkpoints import tiny_checkpoint
from tests.reference import Reference
from tests.workers.backends.torch.driver import generate, sequence, start, step, unloaded
from workers.sequence import Row

PROMPT = list(range(100, 140))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama")


def test_blocks_hold_transformers_kv_in_the_stated_layout(folder):
    backend = unloaded(folder)
    assert backend.load().block_size == 16
    info = backend.allocate(8)
    generate(backend, [sequence(PROMPT[:32], [7, 2])], 1)
    data, layout = backend.read_blocks([7, 2]), info.layout
    assert (data.dtype, data.shape) == (torch.uint8, (2, layout.block_bytes))
    assert (info.device_blocks, layout.dtype) == (8, "float32")

    sizes = {"token": 16, "kv": 2, "head": layout.kv_heads, "dim": layout.head_dim}
    blocks = data.view(torch.float32).view(2, layout.layers, *(sizes[a] for a in layout.axes))
    axes = "".join(axis[0] for axis in layout.axes)
    ours = torch.einsum(f"bl{axes}->lkhbtd", blocks).flatten(3, 4)
    with torch.no_grad():
        output = Reference(folder).model(torch.tensor([PROMPT[:32]]), use_cache=True)
    theirs = [torch.cat([layer.keys, layer.values]) for layer in output.past_key_values.layers]
    torch.testing.assert_close(ours, torch.stack(theirs), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sequence_goes_on_from_blocks_moved_to_another_backend(folder, dtype):
    source, target = start(folder, dtype=dtype), start(folder, dtype=dtype)
    stayed, moved = sequence(PROMPT, [3, 0, 127]), sequence(PROMPT, [9, 127, 4])
    step(source, [Row(stayed, 39)])
    data = source.read_blocks(stayed.block_ids)
    generate(source, [stayed], 8)
    target.write_blocks(moved.block_ids, data)
    assert torch.equal(target.read_blocks(moved.block_ids), data)
    assert not torch.equal(source.read_blocks(stayed.block_ids), data), "a read must be a copy"
    moved.computed = 39
    generate(target, [moved], 8)
    assert moved.token_ids == stayed.token_ids


def test_sequences_share_prefix_blocks(folder):
    backend = start(folder)
    first, second = sequence(PROMPT, [5, 1, 8]), sequence([*PROMPT[:32], 7], [5, 1, 3], id=1)
    generate(backend, [first], 1)
    second.computed = 32
    generate(backend, [first, second], 6)
    reference = Reference(folder)
    reference.assert_greedy(PROMPT, first.token_ids[40:])
    reference.assert_greedy(second.token_ids[:33], second.token_ids[33:])


@pytest.mark.parametrize("stale", [torch.nan, torch.inf, 1e30])
def test_stale_contents_change_nothing(folder, stale):
    backend, blocks = start(folder, kv_blocks=6), list(range(6))

    def run(filler):
        data = backend.read_blocks(blocks).view(torch.float32).clone().fill_(filler)
        backend.write_blocks(blocks, data.view(torch.uint8))
        long, short = sequence(PROMPT, [4, 1, 3], logprobs=3), sequence([7], [2], 1, logprobs=3)
        return generate(backend, [long, short], 6, lambda: 11)

    assert run(stale) == run(0.0)


def test_a_dummy_batch_changes_no_block(folder):
    backend, blocks = start(folder, kv_blocks=3), [0, 1, 2]
    generate(backend, [sequence(range(1, 49), blocks)], 1)
    before = backend.read_blocks(blocks)
    backend.forward_dummy()
    assert torch.equal(backend.read_blocks(blocks), before)


def test_an_unused_cache_takes_no_memory(folder):
    backend = unloaded(folder)
    blocks = 2**30 // backend.load().layout.block_bytes
    before = psutil.Process().memory_info().rss
    backend.allocate(blocks)
    assert psutil.Process().memory_info().rss - before < 2**30 / 4
