import pytest

from tests.checkpoints import tiny_checkpoint
from tests.daemon import generate
from tests.executor.cluster.support import assert_gives_reference_tokens, make_cert
from tests.executor.layerwise.pair import run_pair
from tests.executor.layerwise.support import SMALL, assert_recorded_no_tokens, prompts_of
from tests.reference import Reference


def test_a_cloud_of_two_nodes_under_mutual_tls(model, reference, tmp_path):
    tls = make_cert(tmp_path, "node", "127.0.0.1")
    sides = {"edge": {"tp": 2}, "cloud": {"nodes": 2, "cp": 2}}
    with run_pair(model, tls=tls, last_layers=2, **sides, **SMALL) as pair:
        assert_gives_reference_tokens(pair.edge, reference, tls=tls)
        assert [worker.node for worker in pair.cloud.client.status().workers] == [0, 1]


@pytest.mark.parametrize("experts", [False, True])
def test_two_dp_groups(model, reference, tmp_path, experts):
    """Each has a cloud node of its own, or else experts keep both in lockstep on either side."""
    if experts:
        model = tiny_checkpoint(tmp_path, "mixtral", num_hidden_layers=3, vocab_size=8192)
        reference = Reference(model)
    with run_pair(model, dp=2, cloud={"nodes": 2 - experts}, tapped=True, **SMALL) as pair:
        prompts = prompts_of(1, 37, 5, 20, 9, 14, 3)
        outputs = generate(pair.edge, prompts, 10, max_step_tokens=24)
        outputs += generate(pair.edge, prompts[:1], 10)  # with one group idle
        for prompt, output in zip([*prompts, prompts[0]], outputs, strict=True):
            assert len(output) == 10
            reference.assert_greedy(prompt, output)
        assert all(group.steps for group in pair.cloud.client.status().groups)
        assert not pair.edge.client.status().incidents
        assert_recorded_no_tokens(pair.tap, prompts + outputs)
