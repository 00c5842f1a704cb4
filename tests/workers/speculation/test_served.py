"""Speculation on the torch backend, through real daemons."""

import json
import os

import pytest

from tests import speculation
from tests.daemon import cli, run_daemon
from tests.executor.transfer.support import run_all
from tests.reference import Reference
from tests.speculation import GREEDY, SEEDED, SETTINGS, answers, totals


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return speculation.cycling_checkpoint(tmp_path_factory.mktemp("cycling"))


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="module")
def pair(model):
    settings = SETTINGS | {"speculate": "ngram"}
    roles = {"role": "prefill"}, {"role": "decode", "overlap": True}
    with run_all(model, *(settings | role for role in roles)) as daemons:
        yield daemons


def test_ngrams_change_no_token_with_overlap_and_any_option(pair, reference, tmp_path):
    speculation.load_adapter(pair[1], tmp_path / "adapter")
    speculation.assert_no_token_changes(pair[1], reference, 0.4, adapted=True)


def test_a_decode_instance_drafts_from_pulled_kv(pair, reference):
    speculation.assert_drafts_from_pulled_kv(*pair, reference, 0.4)


def test_status_shows_the_method_and_the_counts(pair):
    answers(pair[0], GREEDY[:1])
    drafted, accepted = totals(pair[0])
    lines = pair[0].cli("status").stdout.splitlines()
    assert any(line.endswith("ngram, up to 15 draft tokens") for line in lines)
    assert accepted > 0
    assert any(line.split()[-2:] == [str(drafted), str(accepted)] for line in lines)


def test_a_draft_model_on_two_ranks_changes_no_token_and_outlives_a_fault(
    model, reference, tmp_path
):
    draft = speculation.draft_checkpoint(model, tmp_path / "draft")
    with run_daemon(model, speculate="draft", draft_model=draft, tp=2, **SETTINGS) as daemon:
        found = answers(daemon, SEEDED[:1])
        drafted, accepted = totals(daemon)
        # It draws with the request's own noise.
        assert accepted >= max(10, 0.85 * drafted)
        speculation.assert_as_transformers(reference, SEEDED[:1], found)
        speculation.assert_recovers(daemon, reference, 0.9)


def test_groups_that_share_experts_draft_each_for_itself_and_outlast_a_drafts_nan(tmp_path):
    model = speculation.cycling_checkpoint(tmp_path, "mixtral")
    settings = SETTINGS | {"backend": "tests.workers.speculation.backend:SpoilingBackend"}
    with run_daemon(model, speculate="ngram", dp=2, ep=2, **settings) as daemon:
        found = answers(daemon, GREEDY, GREEDY[:1], iterations=2)  # at last with one group idle
        assert all(group.accepted_tokens for group in daemon.client.status().groups)
    speculation.assert_as_transformers(Reference(model), GREEDY + GREEDY[:1], found)


def test_check_names_a_draft_model_that_does_not_fit(model, tmp_path):
    draft = speculation.draft_checkpoint(model, tmp_path / "draft")
    config = json.loads((draft / "config.json").read_text()) | {"vocab_size": 640}
    (draft / "config.json").write_text(json.dumps(config))
    checked = cli("check", "--model", model, "--speculate", "draft", "--draft-model", draft)
    assert checked.returncode == os.EX_CONFIG
    assert f"{draft} does not fit {model}: its vocab_size is 640, not 512" in checked.stderr
