"""Pipeline stages on real vLLM: the conformance cases, faults, adapters, weights and layouts."""

import os
import signal

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.conformance.conftest import Served, stream  # noqa: F401
from tests.conformance.support import KV_BLOCKS
from tests.conformance.test_constraints import *  # noqa: F403
from tests.conformance.test_pipelining import *  # noqa: F403
from tests.conformance.test_scheduling import *  # noqa: F403
from tests.daemon import cli, generate, run_daemon, run_nodes
from tests.executor.cluster.support import assert_scores_a_prompt
from tests.executor.lora.support import assert_mixed_batch, load, unload_all
from tests.executor.recovery.support import kill, recover
from tests.integration.image_support import tiny_qwen3_vl
from tests.integration.transfer_support import assert_pulls
from tests.integration.vllm_plugin import support as plugin
from tests.integration.vllm_plugin.conftest import _vllm_environment, sent  # noqa: F401
from tests.integration.vllm_plugin_support import run_engine
from tests.integration.vllm_support import assert_closed, assert_serves, prompt
from tests.overflow import assert_only_the_broken_rows_fail, overflowing_checkpoint
from tests.reference import Reference

VLLM = {"backend": "vllm", "device": "cpu"}
SHAPE = {"num_hidden_layers": 4}
LAYERS = "0 to 0", "1 to 2", "3 to 3"
PROMPTS, TOKENS = [prompt(length, seed=length) for length in (45, 7, 150, 20)], 40


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("weights")


@pytest.fixture(scope="module")
def model(root):
    return tiny_checkpoint(root / "first", "llama", **SHAPE)


@pytest.fixture(scope="module")
def served(model, root):
    settings = {"kv_blocks": KV_BLOCKS, "block_size": 32, "max_step_tokens": 128, "swap_gib": 0.01}
    settings |= {"max_loras": 1, "weights_dir": root, "fault_grace": 2, "role": "prefill"}
    with run_daemon(model, pp=3, overlap=True, **settings, **VLLM) as daemon:
        yield Served(daemon, Reference(model))


def test_layers_that_do_not_divide_evenly(served):
    said = sorted(each["event"] for each in served.daemon.logged(" has layers "))
    assert said == [f"stage {n} has layers {each}" for n, each in enumerate(LAYERS)]
    assert (served.info.parallel.pp, served.info.limits.overlapping_steps) == (3, 4)
    assert served.daemon.cli("health", "--deep").returncode == 0
    assert_closed(served.daemon)


def test_new_weights_that_overflow_fail_only_the_broken_rows(served, model, root):
    new = overflowing_checkpoint(root / "new", **SHAPE)
    served.daemon.client.update_weights(new)
    assert_only_the_broken_rows_fail(served.daemon, Reference(new))
    served.daemon.client.update_weights(model)


@pytest.mark.parametrize("fault", ["first stage", "last stage", "pause-network"])
def test_requests_go_on_from_the_kept_kv_after_a_fault(served, fault):
    daemon = served.daemon

    def strike():
        if fault == "pause-network":
            assert recover(daemon, fault) == (0, "paused", [True] * 3)
            assert recover(daemon, "resume") == (0, "ready", [True] * 3)
        else:
            os.kill(daemon.worker_pids[0 if fault == "first stage" else 2], signal.SIGKILL)

    before = daemon.client.status()
    outputs = generate(daemon, PROMPTS, TOKENS, meanwhile=strike)
    after = daemon.client.status()
    assert after.epoch == before.epoch + 2  # the lease, and the fault
    computed = after.groups[0].computed_tokens - before.groups[0].computed_tokens
    assert computed == sum(len(asked) + TOKENS - 1 for asked in PROMPTS), "and none twice"
    for asked, output in zip(PROMPTS, outputs, strict=True):
        assert len(output) == TOKENS
        served.reference.assert_greedy(asked, output)


def test_an_adapter_has_a_part_in_each_stage(served, tmp_path):
    merged = plugin.make_adapter(served.reference, tmp_path, seed=1)
    load(served.daemon, "tuned", tmp_path)
    assert_mixed_batch(served.daemon, {"": served.reference, "tuned": merged})
    unload_all(served.daemon)


def test_vllms_scheduler_fills_the_stages_and_outlives_the_middle_one(served, model, sent):  # noqa: F811
    with run_engine(model, served.daemon.address) as llm:
        for index, asked in enumerate(PROMPTS):
            plugin.start_request(llm, str(index), asked, plugin.greedy(TOKENS))
        plugin.run_steps(llm, 8)
        last = [set(step.sequence_ids) for step in plugin.steps(sent)[-3:]]
        kill(served.daemon, 1)
        outputs = plugin.finish_all(llm)
    assert sorted(map(len, last)) == [1, 1, 2]
    assert len(set.union(*last)) == 4
    assert max(unanswered for _, unanswered in sent) > 3
    for index, asked in enumerate(PROMPTS):
        assert len(outputs[str(index)]) == TOKENS
        served.reference.assert_greedy(asked, outputs[str(index)])


def test_kv_moves_between_three_stages_and_one(served, model):
    with run_daemon(model, role="decode", kv_blocks=8, block_size=32, **VLLM) as whole:
        assert_pulls(served.daemon, whole, served.reference)
        assert_pulls(whole, served.daemon, served.reference)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--pp", 2, "--speculate", "ngram"], "--pp 2 does not support speculation"),
        (["--pp", 2, "--backend", "torch"], "the torch backend has no pipeline parallelism"),
        (["--pp", 4], "the first stage would have only 1 of the 2 layers"),
    ],
)
def test_check_names_what_cannot_run(tmp_path, flags, cause):
    done = cli("check", "--model", tiny_qwen3_vl(tmp_path), "--backend", "vllm", *flags)
    assert (done.returncode, cause in done.stderr) == (78, True), done.stderr


def test_a_stage_of_two_ranks_on_each_of_two_nodes(tmp_path):
    model = tiny_checkpoint(tmp_path, "mixtral", num_hidden_layers=3, tie_word_embeddings=True)
    reference = Reference(model)
    with run_nodes(model, pp=2, tp=2, etp=2, kv_blocks=4, **VLLM) as (master, _):
        assert_serves(master, reference)
        assert_scores_a_prompt(master, reference, prompt(40))


def test_two_pipelines_of_a_dense_model(model):
    reference = Reference(model)
    with run_daemon(model, dp=2, pp=2, kv_blocks=4, **VLLM) as daemon:
        kill(daemon, 3)
        assert_serves(daemon, reference, dp=2)
