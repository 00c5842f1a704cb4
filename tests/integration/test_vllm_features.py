"""A thinking budget and a trace on vLLM's own worker."""

import pytest

from tests.conformance.support import TINY
from tests.daemon import run_daemon
from tests.executor.profiling.support import assert_profiles
from tests.reference import Reference
from tests.thinking import START, TEXT, assert_cut_at, encode, reasoning_checkpoint, think

VLLM = {"backend": "vllm", "backend_options": {"enforce_eager": True}, "dtype": "float32"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return reasoning_checkpoint(tmp_path_factory.mktemp("reasoning"), **TINY)


@pytest.fixture(scope="module")
def daemon(folder, tmp_path_factory):
    settings = {"early_stopping_text": TEXT, "profile_dir": tmp_path_factory.mktemp("traces")}
    with run_daemon(folder, kv_blocks=8, overlap=True, **settings, **VLLM) as daemon:
        yield daemon


def test_the_forced_text_is_what_vllm_computes_next(daemon, folder):
    prompt, budgets, reference = [7, START], (0, 4), Reference(folder)
    outputs = think(daemon, [(prompt, budget) for budget in budgets], 14, iterations=6)
    for budget, output in zip(budgets, outputs, strict=True):
        assert_cut_at(budget, reference, prompt, output, encode(folder, TEXT))


def test_a_trace_has_its_steps_labelled(daemon):
    assert_profiles(daemon)
