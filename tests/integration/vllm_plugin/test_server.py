"""`vllm serve` is slow to start, so one server on SmolLM2 takes all that needs HTTP."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from transformers import AutoTokenizer

from tests.checkpoints import smollm2
from tests.daemon import run_daemon, wait_for
from tests.integration.vllm_plugin.support import (
    make_adapter,
    prompt,
)
from tests.integration.vllm_plugin_support import run_server
from tests.overflow import CAUSE
from tests.reference import Reference

CHAT = [{"role": "user", "content": "What is a ring buffer? Answer in two sentences."}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Lyon", "Oslo"]}, "days": {"enum": [1, 2]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOL = {"name": "weather", "description": "The forecast", "parameters": WEATHER}


@pytest.fixture(scope="module")
def smol_daemon():
    with run_daemon(smollm2(), backend="torch", block_size=16, kv_blocks=64) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def server(smol_daemon):
    flags = ["--enable-lora", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with run_server(smollm2(), smol_daemon.address, *flags) as server:
        server.wait_ready()
        yield server


@pytest.fixture(scope="module")
def reference():
    return Reference(smollm2())


@pytest.fixture(scope="module")
def answer(reference):
    tokenizer = AutoTokenizer.from_pretrained(smollm2())
    token_ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    return tokenizer.decode(reference.greedy(token_ids, 16))


def error_of_a_streamed_response(server, **fields):
    body = {"input": "A ring", "stream": True, **fields}
    last = server.http.post("/v1/responses", json=body).text.strip().splitlines()[-1]
    event = json.loads(last.removeprefix("data: "))
    assert event["type"] == "error"
    return event["code"], event["message"]


class TestServer:
    """In this order: the last three tests end the daemon or the server."""

    def chat(self, server):
        return server.post("chat/completions", messages=CHAT, temperature=0, max_tokens=16)

    def test_a_chat_gets_the_greedy_text_of_transformers(self, server, answer):
        first, second = self.chat(server), self.chat(server)
        assert first["choices"][0]["message"]["content"] == answer
        assert second["choices"][0]["message"]["content"] == answer
        assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 32

    def test_the_end_of_the_text_stops_a_chat(self, server):
        hello = [{"role": "user", "content": "Hi"}]
        reply = server.post(
            "chat/completions", messages=hello, temperature=0, logprobs=True, top_logprobs=2
        )
        (choice,) = reply["choices"]
        assert choice["finish_reason"] == "stop"
        for entry in choice["logprobs"]["content"]:
            best, second = entry["top_logprobs"]
            assert entry["logprob"] == best["logprob"] > second["logprob"]

    def test_the_server_has_the_length_that_the_daemon_can_hold(self, server):
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] == 1024
        response = server.http.post("/v1/completions", json={"prompt": [1] * 1024})
        assert response.status_code == 400
        assert "1024" in response.json()["error"]["message"]
        assert 'block_size="16"' in server.http.get("/metrics").text

    def test_refused_options_are_named_and_harm_no_other_request(self, server, answer):
        chat = {"messages": CHAT}
        cases = {
            "regex": {"structured_outputs": {"regex": "(unclosed"}},
            "json_schema": {"structured_outputs": {"json": {"type": "no such type"}}},
            "thinking_budget": {"thinking_token_budget": 3},
            "vllm_xargs": {"vllm_xargs": {"depth": 1}},
            "kv_transfer_params": {"kv_transfer_params": {"do_remote_decode": True}},
            "temperature": {"temperature": 1e300},
        }
        with ThreadPoolExecutor(1) as pool:
            bystander = pool.submit(self.chat, server)
            for name, option in cases.items():
                response = server.http.post("/v1/chat/completions", json=chat | option)
                assert response.status_code == 400, name
                assert name in response.json()["error"]["message"]
            assert bystander.result(120)["choices"][0]["message"]["content"] == answer

        body = chat | {"stream": True, "structured_outputs": {"regex": "(unclosed"}}
        first_event = server.http.post("/v1/chat/completions", json=body).text.splitlines()[0]
        error = json.loads(first_event.removeprefix("data: "))["error"]
        assert (error["code"], "regex" in error["message"]) == (400, True)

    def test_a_response_format(self, server):
        format_ = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
        reply = server.post("chat/completions", messages=CHAT, response_format=format_, n=2, seed=1)
        for choice in reply["choices"]:
            assert choice["finish_reason"] == "stop"
            jsonschema.validate(json.loads(choice["message"]["content"]), WEATHER)

    @pytest.mark.parametrize("choice", ["required", {"function": {"name": "weather"}}])
    def test_a_tool_call(self, server, choice):
        tools = [{"type": "function", "function": TOOL}]
        reply = server.post(
            "chat/completions", messages=CHAT, tools=tools, tool_choice=choice, temperature=0
        )
        call = reply["choices"][0]["message"]["tool_calls"][0]["function"]
        assert call["name"] == "weather"
        jsonschema.validate(json.loads(call["arguments"]), WEATHER)

    def test_the_responses_route(self, server):
        text = {"format": {"type": "json_schema", "name": "weather", "schema": WEATHER}}
        reply = server.post("responses", input="Rain in Oslo?", text=text, temperature=0)
        jsonschema.validate(json.loads(reply["output"][0]["content"][0]["text"]), WEATHER)
        forced = {"type": "function", "name": "weather"}
        reply = server.post(
            "responses", input="Rain?", tools=[forced | TOOL], tool_choice=forced, temperature=0
        )
        assert reply["output"][-1]["name"] == "weather"
        jsonschema.validate(json.loads(reply["output"][-1]["arguments"]), WEATHER)

    def test_a_streamed_response_ends_with_the_cause_of_its_refusal(self, server):
        text = {"format": {"type": "json_schema", "name": "x", "schema": {"type": "odd"}}}
        code, message = error_of_a_streamed_response(server, text=text)
        assert (code, "Invalid type: odd" in message) == ("invalid_request_error", True)

    def test_echo_with_logprobs(self, server, reference):
        token_ids = prompt(20)
        reply = server.post("completions", prompt=token_ids, echo=True, logprobs=1, max_tokens=0)
        first, *rest = reply["choices"][0]["logprobs"]["token_logprobs"]
        expected = reference.logits(token_ids).log_softmax(1)[range(19), token_ids[1:]]
        assert first is None
        assert rest == pytest.approx(expected.tolist(), abs=1e-3)

    def test_an_adapter_is_loaded_and_served(self, server, reference, tmp_path):
        merged = make_adapter(reference, tmp_path, seed=1)
        load = {"lora_name": "tuned", "lora_path": str(tmp_path / "absent")}
        assert "absent" in server.http.post("/v1/load_lora_adapter", json=load).text
        load["lora_path"] = str(tmp_path)
        assert server.http.post("/v1/load_lora_adapter", json=load).is_success
        options = {"temperature": 0, "max_tokens": 6, "return_token_ids": True}
        reply = server.post("completions", model="tuned", prompt=prompt(9), **options)
        merged.assert_greedy(prompt(9), output := reply["choices"][0]["token_ids"])
        assert output != reference.greedy(prompt(9), len(output))

    def test_a_failure_of_the_model_is_a_500_with_its_cause(self, server, reference, tmp_path):
        make_adapter(reference, tmp_path, seed=1, scale=1e25)
        load = {"lora_name": "huge", "lora_path": str(tmp_path)}
        assert server.http.post("/v1/load_lora_adapter", json=load).is_success
        response = server.http.post("/v1/completions", json={"model": "huge", "prompt": "A ring"})
        assert response.status_code == 500
        assert CAUSE in response.json()["error"]["message"]
        code, message = error_of_a_streamed_response(server, model="huge")
        assert (code, CAUSE in message) == ("server_error", True)

    def test_a_stream_outlives_a_worker_and_a_daemon(self, smol_daemon, server):
        body = {"prompt": "A ring", "max_tokens": 64, "ignore_eos": True, "seed": 3}
        expected = server.post("completions", **body)["choices"][0]["text"]
        before, parts = smol_daemon.client.status(), []
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            for line in filter(lambda line: line.startswith("data: {"), reply.iter_lines()):
                parts.append(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
                if len(parts) == 1:
                    os.kill(before.workers[0].pid, signal.SIGKILL)
                    wait_for(lambda: smol_daemon.client.status().groups[0].reclaimed_tokens, 120)
                    smol_daemon.kill()
                    assert server.http.get("/health").is_success
                    smol_daemon.start()
        assert "".join(parts) == expected
        assert smol_daemon.client.status().groups[0].sampled_tokens

    def test_a_killed_server_is_replaced_on_the_same_workers(self, smol_daemon, server, answer):
        before = smol_daemon.client.status()
        body = {"prompt": "A ring", "max_tokens": 900, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            next(lines := response.iter_lines())
            # Only this pid, which leaves vLLM's engine process behind with the lease.
            server.process.kill()
            server.process.wait(15)
            lines.close()
        wait_for(lambda: not smol_daemon.client.status().groups[0].scheduler)
        server.start()
        server.wait_ready()
        assert self.chat(server)["choices"][0]["message"]["content"] == answer
        after = smol_daemon.client.status()
        assert [each.pid for each in after.workers] == [each.pid for each in before.workers]
        assert after.groups[0].scheduler != before.groups[0].scheduler

    def test_requests_come_and_go_while_it_waits(self, smol_daemon, server):
        def waiting():
            metrics = server.http.get("/metrics").text
            return float(re.search(r"num_requests_waiting\{.*\} (.*)", metrics)[1])

        smol_daemon.kill()
        body = {"prompt": "A ring", "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body):
            wait_for(lambda: waiting() == 1)
        wait_for(lambda: waiting() == 0)
        server.process.terminate()
        assert server.process.wait(60) == 0
