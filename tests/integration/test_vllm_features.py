"""A thinking budget, grammars, prompt logprobs and a trace on two of vLLM's own workers."""

import pytest

from tests.conformance.support import TINY
from tests.daemon import run_daemon
from tests.executor.cluster.support import assert_scores_a_prompt
from tests.executor.profiling.support import assert_profiles
from tests.reference import Reference
from tests.schemas import assert_valid_through_a_kill
from tests.thinking import START, STOP, TEXT, assert_cut_at, encode, reasoning_checkpoint, think

VLLM = {"backend": "vllm", "backend_options": {"enforce_eager": True}, "dtype": "float32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return reasoning_checkpoint(tmp_path_factory.mktemp("reasoning"), **TINY)


@pytest.fixture(scope="module")
def daemon(folder, tmp_path_factory):
    settings = {"early_stopping_text": TEXT, "profile_dir": tmp_path_factory.mktemp("traces")}
    with run_daemon(folder, tp=2, kv_blocks=8, overlap=True, **settings, **VLLM) as daemon:
        yield daemon


def test_the_forced_text_is_what_vllm_computes_next(daemon, folder):
    prompt, budgets, reference = [7, START], (0, 4), Reference(folder)
    outputs = think(daemon, [(prompt, budget) for budget in budgets], 14, iterations=6)
    for budget, output in zip(budgets, outputs, strict=True):
        assert_cut_at(budget, reference, prompt, output, encode(folder, TEXT))


def test_a_trace_has_its_steps_labelled(daemon):
    assert_profiles(daemon)


def test_prompt_logprobs_from_a_vocabulary_in_shards(daemon, folder):
    assert_scores_a_prompt(daemon, Reference(folder), list(range(100, 140)))


def test_answers_validate_and_stay_the_same_while_a_worker_is_killed(daemon):
    assert_valid_through_a_kill(daemon, [7, START, STOP], range(4))
