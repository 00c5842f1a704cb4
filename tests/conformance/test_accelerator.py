"""The torch backend's fast paths on real hardware, where a fallback would pass every other test."""

import pytest

from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import tiny_checkpoint
from tests.conformance.rounding import rounded_reference
from tests.conformance.support import TINY
from tests.daemon import prefill, run_daemon, tokens_by_row


@pytest.fixture(autouse=True)
def _known_differences(target):
    """In place of the suite's, which would start its daemons."""
    if target["backend"] != "torch" or target["device"] == "cpu" or target["dtype"] == "float32":
        pytest.skip("for the torch backend on an accelerator, in 16 bits")


@pytest.mark.parametrize(
    ("family", "eager"), [("llama", False), ("llama", True), ("mistral", False), ("mixtral", False)]
)
def test_a_shrinking_batch_decodes_into_new_blocks(tmp_path, target, family, eager):
    # With every expert chosen, rounding cannot change the routing.
    config = {"mistral": {"sliding_window": 24}, "mixtral": {"num_experts_per_tok": 4}}
    folder = tiny_checkpoint(tmp_path, family, **TINY, **config.get(family, {}))
    options = {"backend_options": {"enforce_eager": eager}}
    with run_daemon(folder, kv_blocks=24, **target, **options) as daemon:
        [line] = (record["event"] for record in daemon.logged("decode "))
        if "it needs" in line:
            pytest.skip(line)
        assert line.startswith("decode uses")
        assert ("graphs up to" in line) != eager

        size = daemon.client.info().kv.block_size
        prompts = [[(7 * id_ + 3 * at) % 512 for at in range(size - id_)] for id_ in range(5)]
        sequences = [
            pb.NewSequence(
                id=id_,
                token_ids=prompt,
                block_ids=[9 - id_, id_],
                sampling=pb.Sampling(max_tokens=3 + 2 * id_),
            )
            for id_, prompt in enumerate(prompts)
        ]
        with daemon.client.open() as stream:
            outputs = tokens_by_row(stream.run(prefill(*sequences, iterations=11)))
    assert [len(output) for output in outputs] == [3, 5, 7, 9, 11]
    reference = rounded_reference(folder, target["dtype"])
    for prompt, output in zip(prompts, outputs, strict=True):
        reference.assert_greedy(prompt, output)
