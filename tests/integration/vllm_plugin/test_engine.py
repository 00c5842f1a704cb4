"""vLLM's engine in this process as the client of real daemons, compared with transformers."""

import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from stepring import Sampling, StepringError, Tls
from stepring.vllm import requests
from tests.checkpoints import tiny_checkpoint
from tests.daemon import freeze, run_daemon, wait_for
from tests.executor.model.support import edit_json
from tests.integration.vllm_plugin.support import (
    BLOCK,
    BLOCKS,
    STEP_SEQUENCES,
    STEP_TOKENS,
    TINY,
    added,
    assert_logprobs,
    finish_all,
    generate,
    greedy,
    live_sequences,
    prompt,
    start_request,
    steps,
    tokens,
    without_vllm,
)
from tests.integration.vllm_plugin_support import core_of, run_engine


class TestScheduling:
    @pytest.mark.parametrize("second_runner", ["0", "1"])
    @pytest.mark.parametrize("pipelined", [True, False])
    def test_a_crowd_is_chunked_preempted_and_resumed(
        self, engine, reference, sent, monkeypatch, pipelined, second_runner
    ):
        llm = engine(**{} if pipelined else {"async_scheduling": False})
        # vLLM accepts its second model runner only with a GPU. Here only its outputs matter.
        monkeypatch.setattr(core_of(llm).scheduler, "use_v2_model_runner", second_runner == "1")
        prompts = [prompt(length, length) for length in (5, 8, 100, 17, 1, 30, 16, 9, 61, 3)]
        for each, output in zip(prompts, tokens(llm, prompts, greedy(40)), strict=True):
            assert len(output) == 40
            reference.assert_greedy(each, output)
        finish_all(llm)

        assert any(len(new.token_ids) > new.prompt_length for new in added(sent))
        assert max(sum(step.token_counts) for step in steps(sent)) == STEP_TOKENS
        assert max(len(step.sequence_ids) for step in steps(sent)) <= STEP_SEQUENCES
        assert not live_sequences(sent)

    @pytest.mark.parametrize(("options", "depth"), [({}, 2), ({"async_scheduling": False}, 1)])
    def test_steps_sent_before_the_first_answer(self, engine, daemon, options, depth):
        llm = engine(**options)
        start_request(llm, "a", prompt(5), greedy(8))
        (worker,) = daemon.worker_pids
        with ThreadPoolExecutor(1) as pool:
            freeze(worker)
            try:
                outputs = pool.submit(finish_all, llm)
                wait_for(lambda: daemon.client.status().groups[0].requests_in_flight == depth)
                assert core_of(llm).batch_queue_size == depth
            finally:
                os.kill(worker, signal.SIGCONT)
            assert len(outputs.result(60)["a"]) == 8

    def test_a_cached_prefix_is_not_computed_again(self, engine, reference, sent):
        llm = engine()
        first, second = prompt(35), prompt(35)[:27] + prompt(6, 1)
        tokens(llm, [first], greedy(2))
        reference.assert_greedy(second, tokens(llm, [second], greedy(10))[0])
        assert [new.computed_tokens for new in added(sent)] == [0, 3 * BLOCK]

    def test_a_hit_on_a_block_of_the_same_batch_waits_for_its_step(self, engine, reference, sent):
        prompts = [prompt(9), prompt(18), prompt(3, 1), prompt(27), [*prompt(8), 1]]
        for each, output in zip(prompts, tokens(engine(), prompts, greedy(6)), strict=True):
            reference.assert_greedy(each, output)
        hits = [[new.computed_tokens for new in step.new_sequences] for step in steps(sent)]
        assert hits[:3] == [[0, 0], [BLOCK, BLOCK], [2 * BLOCK]]

    def test_a_chunk_that_is_scheduled_and_taken_back_is_no_hit(self, engine, reference, sent):
        llm = engine(scheduling_policy="priority", long_prefill_token_threshold=3 * BLOCK)
        prompts = {"low": prompt(170), "high": prompt(80, 1)}
        # In the fifth step, the first takes the last three blocks, and then the second needs one.
        for priority, (name, each) in zip((1, 0), prompts.items(), strict=True):
            llm.llm_engine.add_request(
                name, {"prompt_token_ids": each}, greedy(1), priority=priority
            )
            core_of(llm).step()
        outputs = finish_all(llm)
        for name, each in prompts.items():
            assert outputs[name] == reference.greedy(each, 1)
        assert [new.computed_tokens for new in added(sent)] == [0, 0, 12 * BLOCK]

    def test_a_batch_too_large_for_a_message_is_split(self, engine, daemon, reference, sent):
        llm, info = engine(), daemon.client.info()
        info.limits.max_message_bytes = 150
        core_of(llm).model_executor._driver._translator.follow(info)
        prompts = [prompt(9, seed) for seed in range(5)]
        for each, output in zip(prompts, tokens(llm, prompts, greedy(4)), strict=True):
            reference.assert_greedy(each, output)
        assert max(step.ByteSize() for step in steps(sent)) <= 150

    def test_one_request_can_fill_every_block(self, engine, reference):
        llm = engine()
        assert llm.model_config.max_model_len == BLOCKS * BLOCK
        (output,) = tokens(llm, [prompt(180)], greedy(None))
        assert len(output) == BLOCKS * BLOCK - 180
        reference.assert_greedy(prompt(180), output)

    def test_an_abort_frees_its_sequence_and_leaves_the_others(self, engine, reference, sent):
        llm = engine()
        for name in "ab":
            start_request(llm, name, prompt(10, name), greedy(30))
        for _ in range(5):
            llm.llm_engine.step()
        llm.llm_engine.abort_request(["a"])
        outputs = finish_all(llm)
        assert len(outputs["b"]) == 30
        reference.assert_greedy(prompt(10, "b"), outputs["b"])
        assert sum(added(sent)[0].id in step.sequence_ids for step in steps(sent)) <= 6
        assert not live_sequences(sent)

    def test_resetting_the_prefix_cache_under_a_running_request(self, engine, reference, sent):
        llm = engine()
        start_request(llm, "a", prompt(20), greedy(20))
        for _ in range(5):
            llm.llm_engine.step()
        assert llm.reset_prefix_cache(reset_running_requests=True)
        output = finish_all(llm)["a"]
        assert len(output) == 20
        reference.assert_greedy(prompt(20), output)
        assert len(added(sent)) == 2
        assert not live_sequences(sent)

    def test_a_sliding_window_keeps_its_blocks(self, tmp_path):
        # The same class as the other checkpoints, which vLLM takes long to inspect.
        model = tiny_checkpoint(tmp_path, "llama", sliding_window=BLOCK)
        with run_daemon(model, **TINY) as daemon:
            expected = without_vllm(daemon, prompt(40), 30)
            with run_engine(model, daemon.address) as llm:
                assert llm.model_config.get_sliding_window() == BLOCK
                # The second time, vLLM would put null blocks before the window of its cache hit.
                for _ in range(2):
                    assert tokens(llm, [prompt(40)], greedy(30)) == [expected]


class TestSampling:
    def test_each_option_reaches_the_daemon(self, engine, daemon):
        base = {"temperature": 1.5, "seed": 7}
        changes = [
            {},
            {"seed": 8},
            {"temperature": 0.6},
            {"top_k": 3},
            {"top_p": 0.3},
            {"min_p": 0.4},
            {"repetition_penalty": 0.3},
            {"frequency_penalty": -2.0},
            {"presence_penalty": -1.9},
        ]
        cases = [base | change for change in changes]
        expected = [without_vllm(daemon, prompt(12), 60, **case) for case in cases]
        assert len(set(map(tuple, expected))) == len(cases)
        # Together they do not fit, so the draws also outlast preemptions.
        params = [SamplingParams(max_tokens=60, **case) for case in cases]
        assert tokens(engine(), [prompt(12)] * len(cases), params) == expected

    def test_n_choices_differ_with_and_without_a_seed(self, engine, daemon):
        expected = [without_vllm(daemon, prompt(20), 10, temperature=1, seed=s) for s in (5, 6, 7)]
        params = [SamplingParams(n=3, max_tokens=10, seed=seed) for seed in (5, None)]
        seeded, unseeded = generate(engine(), [prompt(20)] * 2, params)
        assert [list(each.token_ids) for each in seeded.outputs] == expected
        assert len({tuple(each.token_ids) for each in unseeded.outputs}) == 3

    def test_numbers_that_do_not_fit_the_protocol_keep_their_meaning(
        self, engine, daemon, reference
    ):
        cases = [
            ({"seed": -2}, {"seed": 2**64 - 2}),
            ({"seed": 1, "top_k": -1}, {"seed": 1}),
            ({"seed": 1, "top_k": 2**40}, {"seed": 1}),
            ({"seed": 1, "top_p": 1e-60}, {"top_k": 1}),
            ({"seed": 1, "repetition_penalty": 1e-60}, {"seed": 1, "repetition_penalty": 1e-37}),
            ({"seed": 1, "stop_token_ids": [10**6]}, {"seed": 1}),
        ]
        expected = [without_vllm(daemon, prompt(7), 9, temperature=1, **c) for _, c in cases]
        params = [SamplingParams(max_tokens=9, **case) for case, _ in cases]
        assert tokens(engine(), [prompt(7)] * len(cases), params) == expected

    def test_logprobs_are_those_of_transformers(self, engine, reference):
        counts = [3, None, 0, 20]
        prompts = [prompt(60, 0), prompt(5, 1), prompt(9, 2), prompt(11, 3)]
        params = [SamplingParams(max_tokens=6, seed=1, logprobs=count) for count in counts]
        for request, count in zip(generate(engine(), prompts, params), counts, strict=True):
            (output,), token_ids = request.outputs, request.prompt_token_ids
            if count is None:
                assert output.logprobs is None
                continue
            assert len(output.logprobs) == 6
            assert_logprobs(reference, [*token_ids, *output.token_ids], output.logprobs, count)

    def test_a_stop_id_ends_the_request(self, engine, reference):
        expected = reference.greedy(prompt(10), 12)
        stop = expected[-1]
        (request,) = generate(engine(), [prompt(10)], greedy(40, stop_token_ids=[stop]))
        assert list(request.outputs[0].token_ids) == expected[: expected.index(stop) + 1]
        assert request.outputs[0].stop_reason == stop


class TestRefusals:
    @pytest.mark.parametrize(
        ("options", "words"),
        [
            (
                {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
                r"--speculative-config \(as --speculate\) is the daemon",
            ),
            (
                {"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}},
                "--kv-transfer-config",
            ),
            ({"kv_offloading_size": 1}, "--kv-offloading-size"),
            ({"worker_extension_cls": "some.Extension"}, "--worker-extension-cls"),
            ({"profiler_config": {"profiler": "cuda"}}, "--profiler-config"),
            ({"runner": "pooling"}, "--runner pooling"),
            ({"logprobs_mode": "raw_logits"}, "--logprobs-mode raw_logits"),
            ({"logits_processors": ["some.module:Processor"]}, "--logits-processors"),
            ({"enable_prompt_embeds": True}, "--enable-prompt-embeds"),
            ({"tensor_parallel_size": 2}, "--tensor-parallel-size is the daemon's to set"),
            ({"hf_overrides": {"rms_norm_eps": 0.1}}, "--hf-overrides"),
            ({"kv_cache_dtype": "fp8", "cpu_offload_gb": 1}, "--kv-cache-dtype.*--cpu-offload-gb"),
            ({"stepring": {"dp_gruop": 1}}, "stepring.dp_gruop"),
            ({"block_size": 32}, "--block-size is 32, and the daemon's is 8"),
            ({"max_model_len": 193}, "--max-model-len is 193, .* at most 192"),
            ({"num_gpu_blocks_override": 26}, "--num-gpu-blocks-override is 26, .* at most 25"),
            ({"max_logprobs": 21}, "--max-logprobs is 21"),
            ({"max_logprobs": -1}, "--max-logprobs is -1"),
            ({"enable_chunked_prefill": False}, "--no-enable-chunked-prefill .* is 48"),
        ],
    )
    def test_a_start_up_option_is_refused_by_name(self, engine, daemon, options, words):
        with pytest.raises(ValueError, match=f"stepring's executor cannot start: .*{words}"):
            engine(**options)
        assert not daemon.client.status().groups[0].scheduler

    def test_parallelism_of_vllm_is_refused(self, tiny_llama):
        options = {"model": str(tiny_llama)}
        options["distributed_executor_backend"] = "stepring.vllm.RemoteExecutor"
        with pytest.raises(NotImplementedError, match="Pipeline Parallelism"):
            EngineArgs(**options, pipeline_parallel_size=2).create_engine_config()
        with pytest.raises(ValueError, match="--data-parallel-size is not supported"):
            InputProcessor(EngineArgs(**options, data_parallel_size=2).create_engine_config())

    @pytest.mark.parametrize("fits", [{"max_model_len": 40}, {"num_gpu_blocks_override": 6}])
    def test_less_than_the_daemon_offers_is_kept(self, engine, fits):
        assert len(tokens(engine(**fits), [prompt(30)], greedy(None))[0]) == 10

    def test_another_model_is_refused_naming_both(self, engine, tiny_llama, tmp_path):
        other = tiny_checkpoint(tmp_path, "llama", vocab_size=300)
        with pytest.raises(ValueError, match="vLLM was given") as refusal:
            engine(other)
        assert f"{other} (LlamaForCausalLM, a vocabulary of 300)" in str(refusal.value)
        assert f"{tiny_llama} (LlamaForCausalLM, a vocabulary of 512)" in str(refusal.value)

    def test_the_weights_are_compared_or_else_the_name(self, engine, tiny_llama, tmp_path):
        folder = shutil.copytree(tiny_llama, tmp_path / "copy")
        core_of(engine(folder)).model_executor.shutdown()
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"\0")
        with pytest.raises(ValueError, match=r"the weights' hash is .* on the daemon"):
            engine(folder)
        (folder / "model.safetensors").unlink()
        with pytest.raises(ValueError, match="no weights here to compare"):
            engine(folder)
        with pytest.raises(ValueError, match="daemon_model is other, but the daemon runs"):
            engine(folder, stepring={"daemon_model": "other"})
        name = str(tiny_llama)
        for meant in {"stepring": {"daemon_model": name}}, {"served_model_name": name}:
            core_of(engine(folder, **meant)).model_executor.shutdown()
        edit_json(folder / "config.json", rope_theta=7)
        with pytest.raises(ValueError, match="rope_theta is unset on the daemon and 7 on vLLM's"):
            engine(folder, served_model_name=str(tiny_llama))

    def test_a_dp_group_that_the_daemon_lacks(self, engine):
        with pytest.raises(StepringError, match="dp_group"):
            engine(stepring={"dp_group": 1})

    def test_what_only_python_callers_can_send(self, engine, reference):
        llm = engine()
        for name, value in (
            ("logprob_token_ids", [1]),
            ("temperature", float("nan")),
            ("repetition_penalty", float("inf")),
        ):
            with pytest.raises(ValueError, match=f"parameter={name}"):
                generate(llm, [prompt(3)], SamplingParams(**{name: value}))
        with pytest.raises(ValueError, match="token -1 is outside"):
            generate(llm, [[3, -1]], greedy(1))
        huge = StructuredOutputsParams(regex="a" * (requests.MAX_OPTION_BYTES + 1))
        with pytest.raises(ValueError, match="the sampling options take"):
            generate(llm, [[3]], greedy(1, structured_outputs=huge))
        huge.regex, huge.choice = "a", ["b"]
        with pytest.raises(ValueError, match="only use one kind"):
            generate(llm, [[3]], greedy(1, structured_outputs=huge))
        with pytest.raises(ValueError, match="streaming input"):
            llm.llm_engine.input_processor.process_inputs(
                "a", {"prompt_token_ids": [1]}, greedy(1), ("generate",), resumable=True
            )
        with pytest.raises(NotImplementedError, match="worker call get_model_inspection"):
            llm.collective_rpc("get_model_inspection")
        reference.assert_greedy(prompt(3), tokens(llm, [prompt(3)], greedy(3))[0])

    @pytest.mark.parametrize(
        ("mm_features", "embeds", "words"),
        [([object()], None, "multimodal input"), (None, torch.zeros(1, 4), "prompt_embeds")],
    )
    def test_input_that_is_not_tokens(self, mm_features, embeds, words):
        request = EngineCoreRequest("a", [1], mm_features, greedy(1), None, 0, *[None] * 3, embeds)
        with pytest.raises(ValueError, match=words):
            requests.check_input(request, 512)

    def test_no_sampling_option_of_vllm_is_overlooked(self):
        left_to_vllm = """n stop stop_token_ids ignore_eos max_tokens flat_logprobs detokenize
            skip_special_tokens spaces_between_special_tokens include_stop_str_in_output output_kind
            skip_clone output_text_buffer_length routed_experts_prompt_start
            skip_reading_prefix_cache repetition_detection"""
        known = {*left_to_vllm.split(), *requests.REFUSED, *Sampling.DESCRIPTOR.fields_by_name}
        known ^= {"thinking_budget", "thinking_token_budget", "grammar", "structured_outputs"}
        assert {name for name in SamplingParams.__struct_fields__ if name[0] != "_"} == known

    def test_another_executor_keeps_its_options(self, tiny_llama):
        processor = InputProcessor(EngineArgs(str(tiny_llama)).create_engine_config())
        params = greedy(4, logprob_token_ids=[1])
        request = processor.process_inputs("a", {"prompt_token_ids": [1]}, params, ("generate",))
        assert request.sampling_params.logprob_token_ids == [1]


class TestWaits:
    def test_it_waits_for_a_lease_and_says_who_holds_it(self, engine, daemon, said):
        with ThreadPoolExecutor(1) as pool:
            with daemon.client.open("the old vLLM"):
                with pytest.raises(StepringError, match=r"gave up .* after 0\.3 s.*the old vLLM"):
                    engine(stepring={"wait": 0.3})
                starting = pool.submit(engine, stepring={"wait": 50})
                wait_for(lambda: re.search(r"Waiting up to (50|4\d) s.*the old vLLM", said.text))
            assert len(tokens(starting.result(60), [prompt(3)], greedy(2))[0]) == 2

    def test_the_tls_variables_open_a_port_that_needs_them(self, tiny_llama, tmp_path, monkeypatch):
        cert, key = tmp_path / "cert", tmp_path / "key"
        command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
        options = ["subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
        subprocess.run([*command.split(), *options], check=True, capture_output=True, timeout=60)
        # It has no services, and says so only to a client that gets through the handshake.
        server = grpc.server(ThreadPoolExecutor(1))
        port = server.add_secure_port("127.0.0.1:0", Tls(cert, key, cert).server_credentials())
        server.start()

        def outcome(wait):
            with (
                pytest.raises(StepringError) as failure,
                run_engine(tiny_llama, f"127.0.0.1:{port}", {"wait": wait}),
            ):
                pass
            return failure.value.code

        try:
            assert outcome(wait=0) == grpc.StatusCode.UNAVAILABLE
            for name, path in ("CERT", cert), ("KEY", key), ("CA", cert):
                monkeypatch.setenv(f"STEPRING_TLS_{name}", str(path))
            assert outcome(wait=30) == grpc.StatusCode.UNIMPLEMENTED
        finally:
            server.stop(0).wait(15)
