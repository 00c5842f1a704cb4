"""The torch backend's paged attention and graphs, on the doubled torch_npu."""

from itertools import pairwise

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from tests.checkpoints import tiny_checkpoint
from tests.conformance.rounding import rounded_reference
from tests.integration.ascend.emulated import BLOCK, checked, generate, sequence, start
from workers.placement import Placement

pytestmark = pytest.mark.usefixtures("double")


def started(folder, **settings):
    spec = checked(folder, **{"backend": "torch", "backend_options": ""} | settings).spec
    return start(spec, Placement(0, 1, 0, 1, 0))


def assert_serves(backend, folder):
    """In blocks that hold NaN. One sequence decodes into its second block."""
    backend.write_blocks(range(12), backend.read_blocks(range(12)).fill_(255))
    prompts = [list(range(id_, id_ + length)) for id_, length in enumerate((3, BLOCK - 2, 40))]
    sequences = [sequence(id_, prompt, [9 - id_, id_]) for id_, prompt in enumerate(prompts)]
    reference = rounded_reference(folder, "float16")
    for prompt, output in zip(prompts, generate(backend, sequences, 6), strict=True):
        reference.assert_greedy(prompt, output)


@pytest.mark.parametrize(
    ("family", "config"),
    # With every expert chosen, rounding cannot change the routing.
    [("llama", {}), ("mixtral", {"num_experts_per_tok": 4})],
)
def test_replays_give_transformers_tokens(tmp_path, capsys, monkeypatch, family, config):
    backend, kv = started(tiny_checkpoint(tmp_path, family, **config))
    assert "fused infer attention, and graphs up to 8 rows" in capsys.readouterr().out
    assert kv.block_size == BLOCK
    monkeypatch.delattr("torch_npu.npu_fused_infer_attention_score")  # only replays are left
    assert_serves(backend, tmp_path)


def test_lengths_are_never_given_to_the_graph_that_was_replayed_last(tiny_llama, monkeypatch):
    backend, updated, update = started(tiny_llama)[0], [], torch.npu.NPUGraph.update

    def noted(graph, **changes):
        updated.append(graph)
        update(graph, **changes)

    monkeypatch.setattr(torch.npu.NPUGraph, "update", noted)
    generate(backend, [sequence(0, [1, 2], [0])], 5)
    assert len(updated) == 4
    assert all(before is not after for before, after in pairwise(updated))


def test_blocks_travel_in_the_layout_of_the_other_devices(tiny_llama):
    blocks = []
    for device in ("npu", "cpu"):
        backend, _ = started(tiny_llama, device=device, block_size=BLOCK, kv_blocks=12)
        generate(backend, [sequence(1, range(2 * BLOCK), [5, 3])], 1)
        blocks.append(backend.read_blocks([5, 3]))
        backend.write_blocks([0, 1], blocks[0])
        assert torch.equal(backend.read_blocks([0, 1]), blocks[0])
    torch.testing.assert_close(*(each.view(torch.float16) for each in blocks), atol=0.02, rtol=0)


def test_rows_that_name_more_blocks_than_there_are_get_plain_attention(tiny_llama):
    backend, _ = started(tiny_llama)
    prefix = list(range(BLOCK))
    generate(backend, [sequence(0, prefix, [11])], 1)
    sequences = [sequence(id_, [*prefix, id_], [11, id_], BLOCK) for id_ in range(8)]
    reference = rounded_reference(tiny_llama, "float16")
    for id_, output in enumerate(generate(backend, sequences, 2)):
        reference.assert_greedy([*prefix, id_], output)


def test_a_window_gets_plain_attention(tmp_path, capsys):
    backend, _ = started(tiny_checkpoint(tmp_path, "mistral", sliding_window=24))
    assert "it needs a --max-model-len within" in capsys.readouterr().out
    assert_serves(backend, tmp_path)


def test_a_graph_that_keeps_its_first_lengths_is_not_used(tiny_llama, capsys, monkeypatch):
    update = torch.npu.NPUGraph.update
    monkeypatch.setattr(torch.npu.NPUGraph, "update", lambda self, **_: update(self, [{}]))
    backend, _ = started(tiny_llama)
    assert "but no graphs: a replay differs" in capsys.readouterr().out
    assert_serves(backend, tiny_llama)


def test_a_capture_that_fails_leaves_nothing_behind(tiny_llama, capsys, monkeypatch):
    monkeypatch.setattr("tests.graphs.reads_back", lambda operator, args: True)
    backend, _ = started(tiny_llama)
    assert "not permitted when stream is capturing" in capsys.readouterr().out
    assert _get_current_dispatch_mode() is None
    assert_serves(backend, tiny_llama)
