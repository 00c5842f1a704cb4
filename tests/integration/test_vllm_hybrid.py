"""Qwen3-Next and Qwen3.5 on vLLM's own kernels for the cpu, against transformers."""

import asyncio
import os
import shutil
import signal
from unittest import mock

import pytest
from transformers import AutoProcessor
from vllm import SamplingParams

from stepring import AsyncClient, Scheduler, StepringError
from stepring.v1 import executor_pb2 as pb
from tests.conformance.rounding import assert_drawn, assert_prompt_logprobs
from tests.conformance.support import sequence
from tests.daemon import cli, complete, generate, prefill, run_daemon
from tests.executor.recovery.support import kill, reclaim
from tests.hybrid import HybridReference, hybrid_checkpoint
from tests.integration.hybrid_support import (
    STATES,
    assert_chunks_and_reused_states,
    assert_outlives_a_worker,
)
from tests.integration.image_support import Question, answer, picture, png, tiny_qwen3_vl
from tests.integration.vllm_plugin_support import PRIVATE, core_of, run_engine
from tests.overflow import POISON, failed, prompt, run_blind
from tests.stepring.gateway.support import run_gateway
from tests.workers.kept.support import changed, retrain

# With as many blocks as states, a few requests are enough for a preemption.
SETTINGS = {"backend": "vllm", "device": "cpu", "kv_blocks": STATES, "max_step_tokens": 48}


def poison(tensors):
    """That token alone overflows the first layer's state."""
    embedding = tensors["model.embed_tokens.weight"]
    embedding[:, 0], embedding[POISON, 0], tensors["lm_head.weight"][POISON] = 0, 10, 0
    tensors["model.layers.0.linear_attn.in_proj_qkvz.weight"][:, 0] = 3e38


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("weights")


@pytest.fixture(scope="module")
def model(root):
    return changed(hybrid_checkpoint(root / "clean", "qwen3_next"), root / "model", poison)


@pytest.fixture(scope="module")
def reference(model):
    return HybridReference(model)


@pytest.fixture(scope="module")
def daemon(model, root):
    with run_daemon(model, overlap=True, weights_dir=root, **SETTINGS) as daemon:
        yield daemon


@pytest.fixture
def _vllm_environment():
    # vLLM's cpu platform writes LD_PRELOAD and more, which later tests must not inherit.
    with mock.patch.dict(os.environ, PRIVATE, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        yield


def test_chunks_and_reused_states(daemon, reference):
    info = daemon.client.info()
    assert (info.model.dtype, info.kv.block_size) == ("bfloat16", 128), "and vLLM's are larger"
    assert_chunks_and_reused_states(daemon, reference)


def test_what_would_need_another_state_is_refused(daemon, reference):
    asked = prompt(20)
    extra = [sequence(id_, [1], [3]) for id_ in range(2, 2 + STATES)]
    with daemon.client.open() as stream:
        output = stream.run(prefill(sequence(0, asked, [0]))).token_ids[:]
        [error] = stream.run(prefill(sequence(1, asked, [0], computed=19))).refused
        assert (error.code, error.field) == (pb.CODE_FAILED_PRECONDITION, "computed_tokens")
        stream.run(pb.Cleanup(sequence_ids=[1]))

        [error] = stream.run(pb.Step(new_sequences=extra)).refused
        assert (error.code, error.sequence_id) == (pb.CODE_RESOURCE_EXHAUSTED, extra[-1].id)
        for field in "swap_out", "swap_in", "copy":
            stream.send(pb.Step(**{field: {"sources": [1], "targets": [0]}}))
            error = stream.receive().error
            assert (error.code, error.field) == (pb.CODE_FAILED_PRECONDITION, field)
        with pytest.raises(StepringError, match="prefill"):
            stream.run(pb.Export(tokens=20, block_ids=[0]))

        result = stream.run(pb.Step(sequence_ids=[0], iterations=4, draft_counts=[3]))
        assert (len(result.token_ids), any(result.draft_counts)) == (4, False)
        reference.assert_greedy(asked, output + result.token_ids[:])

        # No worker is lost here, and its blocks are whole.
        for command in pb.RECOVERY_COMMAND_PAUSE, pb.RECOVERY_COMMAND_RESUME:
            daemon.client.recover(command)
        kept = reclaim(stream)
        assert (kept.device_tokens[:], "hybrid model" in kept.why_not) == ([], True)


def test_a_state_that_is_not_finite_harms_no_neighbour_and_no_heir(daemon, reference):
    good = sequence(0, prompt(5), [0])
    broken = [sequence(id_, [*prompt(id_ - 1), POISON], [id_]) for id_ in range(1, STATES)]
    heirs = [sequence(STATES + id_, prompt(id_, id_), [id_]) for id_ in range(1, STATES)]
    with daemon.client.open() as stream:
        tokens, results = run_blind(
            stream,
            prefill(*broken, good, iterations=3),
            pb.Cleanup(sequence_ids=[each.id for each in broken]),
            prefill(*heirs, iterations=4),
        )
    assert [failed(result) for result in results] == [[each.id for each in broken], []]
    for each in good, *heirs:
        reference.assert_greedy(each.token_ids, tokens[each.id])


def test_the_scheduler_preempts_and_shares_no_prefix(daemon, reference):
    drawn = {"temperature": 0.8, "seed": 3, "top_k": 40}
    prompts, counts = [prompt(126, 1), prompt(254)], [134, 8]  # each comes to need three blocks

    async def run():
        async with AsyncClient(daemon.address) as client, Scheduler(client) as scheduler:
            pairs = zip(prompts, counts, strict=True)
            jobs = [complete(scheduler, each, max_tokens=n, **drawn) for each, n in pairs]
            return await asyncio.gather(*jobs), scheduler.counters

    outputs, counters = asyncio.run(run())
    assert (counters.preemptions > 0, counters.prefix_hit_tokens) == (True, 0)
    for asked, output in zip(prompts, outputs, strict=True):
        assert_drawn(reference, asked, output, pb.Sampling(**drawn))


def test_the_gateway_takes_more_choices_than_there_are_states(daemon, reference):
    with run_gateway([daemon.address]) as api:
        options = {"n": STATES + 1, "temperature": 0, "max_tokens": 4, "logprobs": 0}
        name = daemon.client.info().model.name
        reply = api.openai.completions.create(model=name, prompt=prompt(9), **options)
    best = reference.logits(prompt(9))[-1].log_softmax(0).max().item()
    firsts = [each.logprobs.token_logprobs[0] for each in reply.choices]
    assert firsts == pytest.approx([best] * (STATES + 1), abs=reference.tolerance)
    assert reply.usage.completion_tokens == 4 * (STATES + 1)


def test_check_names_a_stage_that_would_have_no_kv(model):
    done = cli("check", "--model", model, "--backend", "vllm", "--device", "cpu", "--pp", 4)
    assert done.returncode
    assert "with --pp 4, stage 0 would have no layer of full attention" in done.stdout + done.stderr


def test_new_weights_serve_and_a_replacement_needs_no_files(daemon, root):
    new = changed(root / "clean", root / "new", retrain)
    expected = HybridReference(new)
    daemon.client.update_weights(new)
    [output] = generate(daemon, [prompt(30)], 8)
    expected.assert_greedy(prompt(30), output)
    shutil.rmtree(new)
    kill(daemon, 0)
    assert generate(daemon, [prompt(30)], 8) == [output]
    daemon.client.update_weights(root / "model")


@pytest.mark.usefixtures("_vllm_environment")
def test_vllms_scheduler_preempts_and_outlives_a_worker(daemon, model, reference):
    with (
        pytest.raises(ValueError, match="--enable-prefix-caching is not supported"),
        run_engine(model, daemon.address, enable_prefix_caching=True),
    ):
        pass
    prompts = [prompt(120, 1), prompt(122, 2), prompt(124, 3), [7], [8]]
    with run_engine(model, daemon.address) as llm:
        engine, finished, params = llm.llm_engine, {}, SamplingParams(temperature=0, max_tokens=20)
        for name, each in enumerate(prompts):
            engine.add_request(str(name), {"prompt_token_ids": each}, params)
        assert core_of(llm).scheduler.max_num_running_reqs == STATES
        requests = core_of(llm).scheduler.requests
        while not any(each.num_preemptions for each in requests.values()):
            assert not any(each.finished for each in engine.step()), "none was preempted"
        os.kill(daemon.worker_pids[0], signal.SIGKILL)
        while engine.has_unfinished_requests():
            finished |= {each.request_id: each.outputs[0] for each in engine.step()}
    for name, each in enumerate(prompts):
        assert finished[str(name)].finish_reason == "length"
        reference.assert_greedy(each, finished[str(name)].token_ids)


@pytest.mark.usefixtures("_vllm_environment")
def test_qwen3_5_at_tp_2_with_an_image(tmp_path):
    model = hybrid_checkpoint(tmp_path / "model", "qwen3_5")
    for file in tiny_qwen3_vl(tmp_path / "other").iterdir():
        if any(word in file.name for word in ("tokenizer", "processor", "template")):
            shutil.copy(file, model)
    reference = HybridReference(model)
    reference.processor, reference.options = AutoProcessor.from_pretrained(model), {}
    question = Question(reference, "Look at this picture: ", png(1), "What is it?")

    async def ask():
        async with AsyncClient(daemon.address) as client, Scheduler(client) as scheduler:
            return await answer(scheduler, question.prompt, question.files)

    with run_daemon(model, tp=2, overlap=True, **SETTINGS) as daemon:
        assert_chunks_and_reused_states(daemon, reference)
        assert_outlives_a_worker(daemon, reference)
        question.assert_greedy(asyncio.run(ask()))
        with run_engine(model, daemon.address) as llm:
            shown = {"prompt": question.text, "multi_modal_data": {"image": picture(1)}}
            params = SamplingParams(temperature=0, max_tokens=8)
            results = llm.generate([shown, {"prompt_token_ids": prompt(60)}], params)
    question.assert_greedy(list(results[0].outputs[0].token_ids))
    reference.assert_greedy(prompt(60), results[1].outputs[0].token_ids)


def test_qwen3_5_with_experts_at_pp_2(tmp_path):
    model = hybrid_checkpoint(tmp_path, "qwen3_5_moe")
    reference = HybridReference(model)
    with run_daemon(model, pp=2, **SETTINGS) as daemon:
        assert_chunks_and_reused_states(daemon, reference)
        assert_outlives_a_worker(daemon, reference)
        with daemon.client.open() as stream:
            result = stream.run(prefill(sequence(0, prompt(30), [0], prompt_logprobs=0)))
    assert_prompt_logprobs(reference, prompt(30), result.prompt_logprobs[0].entries)
