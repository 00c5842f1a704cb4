"""DeepSeek V3 on vllm-ascend's own MLA and expert layers."""

import json
import os
import signal

import pytest
import torch

from stepring.v1 import executor_pb2 as pb
from tests import speculation
from tests.conformance import test_scheduling
from tests.conformance.conftest import Served
from tests.conformance.rounding import rounded_reference
from tests.conformance.support import KV_BLOCKS
from tests.daemon import as_flags, cli, generate, run_daemon
from tests.executor.transfer.support import run_all
from tests.integration import deepseek
from tests.integration.ascend import emulated
from tests.integration.transfer_support import assert_pulls
from tests.integration.vllm_support import prompt
from tests.workers.kept.support import changed, retrain

pytestmark = pytest.mark.usefixtures("double")

NPU = emulated.NPU | {"backend": "vllm", "dtype": "bfloat16"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return deepseek.checkpoint(tmp_path_factory.mktemp("mla") / "model")


@pytest.fixture(scope="module")
def reference(double, model):
    return rounded_reference(model, "bfloat16")


@pytest.fixture(scope="module")
def daemons(double, model):
    common = NPU | {"kv_blocks": KV_BLOCKS, "max_model_len": 512, "max_step_tokens": 160}
    one = {"role": "prefill", "swap_gib": 0.01, "weights_dir": model.parent}
    with run_all(model, common | one, common | {"role": "decode", "tp": 2, "ep": 2}) as both:
        assert all(each.client.info().overlap for each in both)
        yield both


@pytest.fixture(scope="module")
def served(daemons, reference):
    return Served(daemons[0], reference)


test_chunked_prompts = test_scheduling.test_chunked_prompts_and_several_iterations
test_prefix_hits = test_scheduling.test_prefix_hits
test_preemption = test_scheduling.test_preemption_by_recompute_and_by_swap


def assert_close_on_average(daemon, reference):
    """A token's tolerance in bfloat16 is wide, and would pass a slightly wrong RoPE or routing."""
    asked = prompt(150)
    new = pb.NewSequence(token_ids=asked, block_ids=[4, 1], sampling={"prompt_logprobs": 0})
    first = pb.Step(new_sequences=[new], sequence_ids=[0], token_counts=[70])
    with daemon.client.open() as stream:
        results = [stream.run(first), stream.run(pb.Step(sequence_ids=[0], token_counts=[60]))]
        results += [stream.run(pb.Step(sequence_ids=[0], token_counts=[1])) for _ in range(19)]
    found = [e.logprob for each in results for row in each.prompt_logprobs for e in row.entries]
    expected = reference.logits(asked).log_softmax(1)[range(149), asked[1:]]
    errors = (torch.tensor(found) - expected).abs()
    for path in errors.split([70, 60, 19]):  # no context, a cached one, and single tokens
        assert path.median() < 0.08


@pytest.mark.parametrize("side", [0, 1], ids=["tp1", "tp2-ep2"])
def test_each_way_through_attention_gives_transformers_logprobs(daemons, reference, side):
    assert_close_on_average(daemons[side], reference)


def test_vllms_engine_drives_it(daemons, model, reference):
    deepseek.assert_serves_vllms_engine(model, daemons[0], reference)


def test_each_rank_pulls_the_latent_once_from_any_tp(daemons, reference):
    one, two = daemons
    token_bytes = deepseek.LAYERS * (deepseek.LATENT + deepseek.ROPE) * 2
    pulled, tokens = assert_pulls(one, two, reference, is_killed=True)
    assert pulled == 2 * tokens * token_bytes
    pulled, tokens = assert_pulls(two, one, reference)
    assert pulled == tokens * token_bytes


def test_the_derived_weights_follow_an_update_and_outlive_a_worker(daemons, model):
    daemon, new = daemons[0], changed(model, model.parent / "new", retrain)
    reference = rounded_reference(new, "bfloat16")
    daemon.client.update_weights(str(new))
    assert_close_on_average(daemon, reference)
    (new / "model.safetensors").unlink()

    def kill():
        os.kill(*daemon.worker_pids, signal.SIGKILL)

    [output] = generate(daemon, [prompt(150)], 30, kill)
    reference.assert_greedy(prompt(150), output)
    assert daemon.client.status().groups[0].reclaimed_tokens >= 150
    assert_close_on_average(daemon, reference)


def test_a_check_builds_its_layers_without_weights(model, tmp_path):
    folder = deepseek.w8a8(model, tmp_path / "model")
    for file in folder.glob("*.safetensors"):
        file.unlink()
    result = cli("check", "--json", "--model", folder, *as_flags(NPU | {"tp": 2, "ep": 2}))
    assert json.loads(result.stdout)["problems"] == []
    assert "only a load can tell" not in result.stdout


def test_w8a8_drafts_with_mtp_also_after_a_fault(tmp_path):
    plain = deepseek.mtp_checkpoint(tmp_path / "plain")
    model, reference = (
        deepseek.w8a8(plain, tmp_path / "model"),
        rounded_reference(plain, "bfloat16"),
    )
    settings = speculation.SETTINGS | NPU | {"speculate": "mtp", "kv_blocks": 6}
    with run_daemon(model, **settings) as daemon:
        found = speculation.answers(daemon, speculation.GREEDY)
        speculation.assert_as_transformers(reference, speculation.GREEDY, found)
        speculation.assert_recovers(daemon, reference, 0.8)
        assert not daemon.client.status().workers[0].not_kept
