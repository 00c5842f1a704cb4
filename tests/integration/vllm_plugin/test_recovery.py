"""Faults, restarts and new weights under vLLM's engine."""

import os
import random
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import load_file, save_file
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from stepring import StepringError, StepStream
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import tiny_checkpoint
from tests.daemon import run_daemon, wait_for
from tests.integration.vllm_plugin.support import (
    BLOCK,
    BLOCKS,
    TINY,
    added,
    assert_logprobs,
    finish,
    finish_all,
    generate,
    greedy,
    make_adapter,
    prompt,
    run_steps,
    start_request,
    tokens,
)
from tests.integration.vllm_plugin_support import core_of, run_engine
from tests.reference import Reference


@pytest.fixture(scope="module")
def retrained(tiny_llama, tmp_path_factory):
    """The same model with other weights, whose KV differs too."""
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("weights") / "new")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"] *= -1
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.fixture
def own_daemon(tiny_llama):
    with run_daemon(tiny_llama, **TINY) as daemon:
        yield daemon


def pause(daemon):
    for command in pb.RECOVERY_COMMAND_PAUSE, pb.RECOVERY_COMMAND_RESUME:
        assert all(each.ok for each in daemon.client.recover(command).results)


def restart(daemon, **changes):
    daemon.kill()
    daemon.start(**changes)


class TestKeptKv:
    @pytest.mark.parametrize(
        "options", [{}, {"async_scheduling": False, "enable_prefix_caching": False}]
    )
    def test_a_request_goes_on_from_its_kv(self, engine, daemon, reference, sent, options):
        llm = engine(**options)
        start_request(llm, "a", prompt(61), greedy(40, prompt_logprobs=1))
        run_steps(llm, 5)
        os.kill(daemon.worker_pids[0], signal.SIGKILL)
        result = finish(llm)["a"]
        assert len(result.outputs[0].token_ids) == 40
        reference.assert_greedy(prompt(61), result.outputs[0].token_ids)
        assert_logprobs(reference, prompt(61), result.prompt_logprobs[1:], 1)
        _, again = added(sent)
        assert again.computed_tokens == len(again.token_ids) - 1 > 61

    def test_an_idle_engine_keeps_its_prefix_cache(self, engine, daemon, reference):
        llm = engine()
        tokens(llm, [prompt(35)], greedy(2))
        finish_all(llm)
        pause(daemon)
        pause(daemon)
        (result,) = generate(llm, [prompt(35)], greedy(6))
        reference.assert_greedy(prompt(35), result.outputs[0].token_ids)
        assert result.num_cached_tokens == 4 * BLOCK

    def test_blocks_of_a_lost_step_are_no_hits(self, engine, daemon, reference):
        llm = engine()
        tokens(llm, [prompt(BLOCKS * BLOCK - 2, 1)], greedy(1))  # so every block looks written
        finish_all(llm)
        daemon.client.recover(pb.RECOVERY_COMMAND_PAUSE)
        start_request(llm, "lost", prompt(35), greedy(2))
        run_steps(llm, 3)
        llm.llm_engine.abort_request(["lost"])
        daemon.client.recover(pb.RECOVERY_COMMAND_RESUME)
        (result,) = generate(llm, [prompt(35)], greedy(6))
        reference.assert_greedy(prompt(35), result.outputs[0].token_ids)
        assert result.num_cached_tokens == 0

    @pytest.mark.parametrize("pipelined", [True, False])
    def test_a_crowd_is_paused_at_random(self, engine, daemon, reference, monkeypatch, pipelined):
        """Also between the steps of one batch, and with steps on their way."""
        llm, draws, send = engine(async_scheduling=pipelined), random.Random(5), StepStream.send
        prompts = [prompt(17) + prompt(length, length) for length in (5, 70, 1, 30, 9, 44, 3, 16)]
        params = [
            SamplingParams(max_tokens=24, seed=seed, prompt_logprobs=2 if seed == 1 else None)
            for seed in range(len(prompts))
        ]
        expected = tokens(llm, prompts, params)
        assert llm.reset_prefix_cache()
        gaps = [1, *(draws.randint(8, 14) for _ in range(7))]

        def sometimes_pausing(stream, message, *epoch):
            if isinstance(message, pb.Step) and gaps:
                gaps[0] -= 1
                if gaps[0] < 0:
                    del gaps[0]
                    pause(daemon)
            return send(stream, message, *epoch)

        monkeypatch.setattr(StepStream, "send", sometimes_pausing)
        results = generate(llm, prompts, params)
        assert len(gaps) < 5
        assert [list(each.outputs[0].token_ids) for each in results] == expected
        assert_logprobs(reference, prompts[1], results[1].prompt_logprobs[1:], 2)
        finish_all(llm)
        assert core_of(llm).scheduler.kv_cache_manager.usage == 0

    def test_a_request_that_causes_faults_fails_alone(self, engine, daemon, reference, monkeypatch):
        llm, send = engine(), StepStream.send

        def failing_on_the_culprit(stream, message, *epoch):
            if any(new.prompt_length == 6 for new in getattr(message, "new_sequences", ())):
                pause(daemon)
            return send(stream, message, *epoch)

        monkeypatch.setattr(StepStream, "send", failing_on_the_culprit)
        prompts = [prompt(5), prompt(6, 1), prompt(7, 2)]
        first, culprit, last = (each.outputs[0] for each in generate(llm, prompts, greedy(12)))
        assert (culprit.finish_reason, "4 faults" in culprit.stop_reason) == ("error", True)
        for token_ids, output in (prompts[0], first), (prompts[2], last):
            assert len(output.token_ids) == 12
            reference.assert_greedy(token_ids, output.token_ids)

    def test_the_wait_has_a_deadline(self, engine, daemon):
        llm = engine(stepring={"wait": 1})
        daemon.client.recover(pb.RECOVERY_COMMAND_PAUSE)
        try:
            with pytest.raises(StepringError, match=r"gave up .* after 1 s: .* paused"):
                tokens(llm, [prompt(3)], greedy(2))
        finally:
            daemon.client.recover(pb.RECOVERY_COMMAND_RESUME)


class TestRestarts:
    def test_requests_go_on_with_no_kv_and_fewer_blocks(
        self, tiny_llama, own_daemon, reference, sent, said, tmp_path
    ):
        def start_once_vllm_waits():
            wait_for(lambda: re.search(r"Waiting up to (600|59\d) s", said.text), 120)
            own_daemon.start()

        own_daemon.kill()
        merged, lora = make_adapter(reference, tmp_path, 1), LoRARequest("a", 1, str(tmp_path))
        grammar = StructuredOutputsParams(regex="[0-9]{40}")
        digits = greedy(30, stop_token_ids=[511], structured_outputs=grammar)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(start_once_vllm_waits)
            with run_engine(
                tiny_llama, own_daemon.address, max_model_len=80, enable_lora=True
            ) as llm:
                (expected,) = tokens(llm, [prompt(20, 2)], digits)
                assert re.fullmatch(r"\d{30}", llm.get_tokenizer().decode(expected))
                start_request(llm, "plain", prompt(20), greedy(30))
                start_request(llm, "tuned", prompt(20), greedy(30), lora_request=lora)
                start_request(llm, "digits", prompt(20, 2), digits)
                while len(added(sent)) < 4:
                    run_steps(llm, 1)
                restart(own_daemon, kv_blocks=10)
                outputs = finish_all(llm)
                assert max(added(sent)[-1].block_ids) < 10
                assert outputs["digits"] == expected
                for name, model in ("plain", reference), ("tuned", merged):
                    assert len(outputs[name]) == 30
                    model.assert_greedy(prompt(20), outputs[name])

                restart(own_daemon, kv_blocks=BLOCKS)
                own_daemon.wait_ready()
                prompts = [prompt(60, seed) for seed in range(3)]
                for each, output in zip(prompts, tokens(llm, prompts, greedy(4)), strict=True):
                    reference.assert_greedy(each, output)
                assert max(max(new.block_ids) for new in added(sent)[-3:]) >= 10

                restart(own_daemon, kv_blocks=9)
                with pytest.raises(ValueError, match=r"--max-model-len 80, .* at most 72"):
                    tokens(llm, [prompt(3)], greedy(2))

    def test_a_drain_ends_what_runs_and_keeps_the_rest(self, tiny_llama, own_daemon, reference):
        with run_engine(tiny_llama, own_daemon.address) as llm:
            start_request(llm, "running", prompt(9), greedy(40))
            run_steps(llm, 2)
            own_daemon.process.terminate()
            own_daemon.wait_state(pb.STATE_DRAINING)
            run_steps(llm, 3)
            start_request(llm, "new", prompt(9, 1), greedy(2))
            ended = {}
            while own_daemon.process.poll() is None:
                ended |= {each.request_id: each.outputs[0] for each in llm.llm_engine.step()}
            assert (list(ended), own_daemon.exit_code()) == (["running"], 0)
            reference.assert_greedy(prompt(9), ended["running"].token_ids)
            own_daemon.start()
            reference.assert_greedy(prompt(9, 1), finish_all(llm)["new"])

    def test_other_weights_are_refused(self, tiny_llama, own_daemon, retrained):
        with run_engine(tiny_llama, own_daemon.address) as llm:
            restart(own_daemon, model=retrained)
            with pytest.raises(ValueError, match=r"came back changed: .* the weights' hash is"):
                tokens(llm, [prompt(3)], greedy(2))

    def test_other_weights_that_are_meant_mix_with_nothing(
        self, tiny_llama, own_daemon, retrained, tmp_path
    ):
        name = str(tiny_llama)
        with run_engine(tiny_llama, own_daemon.address, {"daemon_model": name}) as llm:
            start_request(llm, "begun", prompt(20), greedy(100))
            run_steps(llm, 3)
            restart(own_daemon, model=retrained, model_name=name)
            start_request(llm, "new", prompt(20), greedy(8))
            begun, new = (each.outputs[0] for _, each in sorted(finish(llm).items()))
            assert (begun.finish_reason, "other weights" in begun.stop_reason) == ("error", True)
            Reference(retrained).assert_greedy(prompt(20), new.token_ids)

            restart(own_daemon, model=tiny_checkpoint(tmp_path, "llama", rms_norm_eps=0.1))
            with pytest.raises(ValueError, match=r"came back changed: .*rms_norm_eps"):
                tokens(llm, [prompt(3)], greedy(2))


def test_a_weights_update_mixes_with_nothing(tiny_llama, reference, retrained, sent):
    new_reference = Reference(retrained)
    with (
        run_daemon(tiny_llama, weights_dir=retrained.parent, **TINY) as daemon,
        ThreadPoolExecutor(1) as pool,
    ):
        with run_engine(tiny_llama, daemon.address) as llm:
            old = {"a": prompt(40), "b": prompt(40, 1)}  # one of them will be preempted
            for name, token_ids in old.items():
                start_request(llm, name, token_ids, greedy(80))
            run_steps(llm, 4)
            update = pool.submit(daemon.client.update_weights, retrained.name)
            next(event for event in daemon.client.events(60) if event.weights_update)
            run_steps(llm, 3)
            start_request(llm, "new", prompt(40), greedy(8))
            outputs = finish_all(llm)
            assert update.result(60).model.weights_updates == 1
            assert any(len(new.token_ids) > new.prompt_length for new in added(sent))
            for name, token_ids in old.items():
                assert len(outputs[name]) == 80
                reference.assert_greedy(token_ids, outputs[name])
            new_reference.assert_greedy(prompt(40), outputs["new"])
            assert outputs["new"] != outputs["a"][:8]

        # A vLLM that starts now takes the operator's weights, and an idle one lets them change.
        with run_engine(tiny_llama, daemon.address) as llm:
            assert tokens(llm, [prompt(40)], greedy(8)) == [outputs["new"]]
            finish_all(llm)
            daemon.client.update_weights(shutil.copytree(tiny_llama, retrained.parent / "old").name)
            reference.assert_greedy(prompt(40), tokens(llm, [prompt(40)], greedy(8))[0])
