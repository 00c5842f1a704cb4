"""Drafts on the GPU double, where a result that is read too early is poisoned."""

import pytest

from tests import queued, speculation
from tests.conformance.rounding import rounded_reference
from tests.daemon import run_daemon
from tests.speculation import GREEDY, RULED, SEEDED, answers, totals

SETTINGS = speculation.SETTINGS | {"device": "cuda", "dtype": "float16", "block_size": 256}


@pytest.mark.parametrize(("method", "least_accepted"), [("ngram", 0.4), ("draft", 0.8)])
def test_drafts_are_accepted_and_change_no_token(tmp_path, method, least_accepted):
    model, settings = speculation.cycling_checkpoint(tmp_path / "model"), {"speculate": method}
    if method == "draft":
        settings["draft_model"] = speculation.draft_checkpoint(model, tmp_path / "draft")
    env = {"PYTHONPATH": queued.search_path()}
    with run_daemon(model, env=env, **SETTINGS | settings) as daemon:
        found = answers(daemon, GREEDY)
        drafted, accepted = totals(daemon)
        found += answers(daemon, SEEDED, iterations=3)
        ruled = [answers(daemon, RULED, speculate=each) for each in (True, False)]
    assert accepted >= max(15, least_accepted * drafted), (drafted, accepted)
    speculation.assert_as_transformers(rounded_reference(model, "float16"), GREEDY + SEEDED, found)
    speculation.assert_equal(*ruled, tolerance=0.05)
