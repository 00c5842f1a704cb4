"""Every method of speculation on real vLLM for the CPU, with its own proposers."""

import pytest

from stepring.v1 import executor_pb2 as pb
from tests import speculation
from tests.daemon import prefill, run_daemon
from tests.executor.transfer.support import run_all
from tests.overflow import POISON, overflowing_checkpoint
from tests.reference import Reference

SETTINGS = speculation.SETTINGS | {"backend": "vllm", "block_size": 16}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return speculation.cycling_checkpoint(tmp_path_factory.mktemp("cycling"))


@pytest.fixture(scope="module")
def reference(model):
    return Reference(model)


def test_ngrams_with_overlap_and_an_adapter(model, reference, tmp_path):
    with run_daemon(model, speculate="ngram", overlap=True, max_loras=1, **SETTINGS) as daemon:
        speculation.load_adapter(daemon, tmp_path / "adapter")
        speculation.assert_no_token_changes(daemon, reference, 0.4, adapted=True)


def test_a_nan_in_a_rejected_draft_fails_no_sequence(tmp_path):
    """The sequence claims KV that other tokens wrote, so that it has POISON only to draft from."""
    model, text = overflowing_checkpoint(tmp_path), [*range(20, 40), 7]
    harmless, outputs = [*text, 8, 9, 10, *text[:-1]], []
    with (
        run_daemon(model, speculate="ngram", **SETTINGS) as daemon,
        daemon.client.open() as stream,
    ):
        for drafts in 0, 7:
            stream.run(prefill(pb.NewSequence(token_ids=harmless, block_ids=range(4))))
            stream.run(pb.Cleanup(sequence_ids=[0]))
            tokens, known = [*text, POISON, 9, 10, *text], len(harmless)
            new = {"block_ids": range(4), "prompt_length": known, "computed_tokens": known}
            step = prefill(pb.NewSequence(token_ids=tokens, **new), draft_counts=[drafts])
            results = [stream.run(step), stream.run(pb.Step(sequence_ids=[0], iterations=5))]
            stream.run(pb.Cleanup(sequence_ids=[0]))
            outputs.append([token for result in results for token in result.token_ids])
    assert len(outputs[0]) == 6
    assert outputs[1] == outputs[0]


def test_eagle_with_overlap_after_a_pull_and_after_a_fault(model, reference, tmp_path):
    head = speculation.eagle_checkpoint(model, tmp_path / "head")
    settings = SETTINGS | {"speculate": "eagle", "draft_model": head, "overlap": True}
    with run_all(model, *(settings | {"role": role} for role in ("prefill", "decode"))) as pair:
        speculation.assert_drafts_from_pulled_kv(*pair, reference, 0.85)
        speculation.assert_no_token_changes(pair[1], reference, 0.85)
        speculation.assert_recovers(pair[1], reference, 0.85)


def test_eagle3(model, reference, tmp_path):
    head = speculation.eagle3_checkpoint(model, tmp_path / "head")
    with run_daemon(
        model, speculate="eagle", draft_model=head, draft_tokens=1, **SETTINGS
    ) as daemon:
        found = speculation.answers(daemon, speculation.GREEDY)
        assert speculation.totals(daemon)[1] >= 10
    speculation.assert_as_transformers(reference, speculation.GREEDY, found)


def test_mtp_on_two_ranks(tmp_path):
    plain = speculation.cycling_checkpoint(tmp_path / "plain", "qwen2")
    model = speculation.mtp_checkpoint(plain, tmp_path / "mimo")
    with run_daemon(model, speculate="mtp", draft_tokens=2, tp=2, **SETTINGS) as daemon:
        speculation.assert_no_token_changes(daemon, Reference(plain), 0.85)


def test_deepseeks_mtp_with_overlap_and_after_a_fault(tmp_path):
    model = speculation.deepseek_checkpoint(tmp_path)
    reference = Reference(model)
    with run_daemon(model, speculate="mtp", overlap=True, **SETTINGS) as daemon:
        speculation.assert_no_token_changes(daemon, reference, 0.85)
        speculation.assert_recovers(daemon, reference, 0.85)


def test_a_draft_model(model, reference, tmp_path):
    draft = speculation.draft_checkpoint(model, tmp_path / "draft")
    with run_daemon(
        model, speculate="draft", draft_model=draft, overlap=True, **SETTINGS
    ) as daemon:
        speculation.assert_no_token_changes(daemon, reference, 0.9)
