"""Drafts in vllm-ascend's own runner, and from its own proposer."""

import pytest

from tests import speculation
from tests.conformance.rounding import rounded_reference
from tests.daemon import run_daemon
from tests.integration.ascend.emulated import NPU
from tests.speculation import GREEDY, SEEDED, SETTINGS, answers, totals

pytestmark = pytest.mark.usefixtures("double")


@pytest.mark.parametrize(
    ("method", "least_accepted"), [("ngram", 0.4), ("eagle", 0.8), ("mtp", 0.8)]
)
def test_drafts_are_accepted_and_change_no_token(tmp_path, method, least_accepted):
    family = "qwen2" if method == "mtp" else "llama"
    plain = model = speculation.cycling_checkpoint(tmp_path / "plain", family)
    settings = SETTINGS | NPU | {"backend": "vllm", "speculate": method, "kv_blocks": 6}
    if method == "mtp":
        model = speculation.mtp_checkpoint(plain, tmp_path / "mimo")
    elif method == "eagle":
        settings["draft_model"] = speculation.eagle_checkpoint(plain, tmp_path / "head")
    with run_daemon(model, **settings) as daemon:
        found = answers(daemon, GREEDY)
        drafted, accepted = totals(daemon)
        found += answers(daemon, SEEDED, iterations=3)
    assert accepted >= max(15, least_accepted * drafted), (drafted, accepted)
    reference = rounded_reference(plain, "float16")
    speculation.assert_as_transformers(reference, GREEDY + SEEDED, found)


def test_groups_that_share_experts_keep_their_proposers_in_step(tmp_path):
    model = speculation.cycling_checkpoint(tmp_path / "model", "mixtral")
    dense = speculation.cycling_checkpoint(tmp_path / "dense")
    head = speculation.eagle_checkpoint(dense, tmp_path / "head")
    settings = SETTINGS | NPU | {"backend": "vllm", "kv_blocks": 6, "dp": 2, "ep": 2}
    with run_daemon(model, speculate="eagle", draft_model=head, **settings) as daemon:
        found = answers(daemon, GREEDY, GREEDY[:1])  # at last with one group idle
        assert all(group.drafted_tokens for group in daemon.client.status().groups)
    reference = rounded_reference(model, "float16")
    speculation.assert_as_transformers(reference, GREEDY + GREEDY[:1], found)
