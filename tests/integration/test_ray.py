"""The builders on a real Ray. `make test-ray` runs this in a network namespace of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress

import psutil
import pytest
import ray
import yaml
from ray import serve
from safetensors.numpy import load_file, save_file
from transformers import AutoTokenizer

from stepring import Client
from stepring.ray import LLMConfig, build_openai_app, build_pd_openai_app
from stepring.ray.config import deep_merge
from tests.checkpoints import smollm2
from tests.daemon import ROOT, START_TIMEOUT, environment, is_gone, wait_for
from tests.executor.lora.support import KINDS, make_adapter
from tests.integration.ray_classes import GreetingIngress
from tests.reference import Reference
from tests.stepring.gateway.support import NAME, Api, Model, assert_gives_reference_text
from tests.stepring.gateway.tool_support import WE
from tests.stepring.gateway.watching_support import ask, scrape, total_of

EXAMPLE = ROOT / "examples/ray_pd.yaml"
ADDRESS = "127.0.0.1:8000"
PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, makes the node's address loopback
    "HF_HUB_OFFLINE": "1",
}

pytestmark = pytest.mark.timeout(900)


def hub_cache(folder):
    """The example names its model without a revision, and here that means the reference's."""
    snapshot = smollm2()
    repository = folder / snapshot.parents[1].name
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(snapshot.name)
    (repository / "snapshots").symlink_to(snapshot.parent)
    return str(folder)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Gives its address."""
    outside = [name for name, stats in psutil.net_if_stats().items() if stats.isup and name != "lo"]
    assert not outside, "Ray would reach the network; use `make test-ray`"
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        hub = hub_cache(tmp_path_factory.mktemp("hub"))
        for name, value in environment(RAY_TMPDIR=folder, HF_HUB_CACHE=hub, **PRIVATE).items():
            patch.setenv(name, value)
        context = ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=2**27)
        try:
            yield context.address_info["gcs_address"]
        finally:
            serve.shutdown()
            ray.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("chat"))


def config(source="folder", **engine):
    return {
        "model_loading_config": {"model_id": NAME, "model_source": str(source)},
        "engine_kwargs": {"num_gpu_blocks_override": 256, "block_size": 16} | engine,
    }


def side(source="folder", **engine):
    return config(source, kv_transfer_config={"kv_connector": "NixlConnector"}, **engine)


def daemons(role):
    """This Ray's, by their command lines."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if f"--role={role}" in process.cmdline():
                found.append(process)
    return found


def address_of(daemon):
    (flag,) = (each for each in daemon.cmdline() if each.startswith("--listen="))
    return flag.removeprefix("--listen=")


def status(daemon):
    with Client(address_of(daemon)) as client:
        return client.status()


def wait_for_a_transfer(api):
    """Until the proxy has heard from prefill, decode computes prompts by itself."""

    def transfers():
        api.complete(os.urandom(20).hex(), 3)
        return sum(status(each).kv_transfer.pulls_ok for each in daemons("decode"))

    before = transfers()
    wait_for(lambda: transfers() > before, START_TIMEOUT)


def delete(name, *roles):
    left = [pid for role in roles for each in daemons(role) for pid in family(each)]
    serve.delete(name)
    wait_for(lambda: all(map(is_gone, left)))


def family(daemon):
    return [each.pid for each in (daemon, *daemon.children(recursive=True))]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"decode_config": {"model_loading_config": {"model_id": "b"}}}, "model ids must match"),
        (
            {"prefill_config": {"engine_kwargs": {"kv_transfer_config": None}}},
            "prefill_config needs engine_kwargs.kv_transfer_config",
        ),
        ({"decode_config": "missing.yaml"}, "decode_config: cannot read missing.yaml"),
        ({"decode_config": {"lora_config": {}}}, "lora_config: stepring does not support it"),
        ({"decode_config": {"engine_kwargs": {"tensor_parallel_size": 0}}}, "whole number from 1"),
        ({"decode_config": {"engine_kwargs": {"enable_prefix_caching": "no"}}}, "true or false"),
        ({"proxy_cls_config": {"proxy_cls": "no.such:Class"}}, "proxy_cls: Invalid python path"),
        ({"proxy_cls_config": {"proxy_cls": "os:PathLike"}}, "subclass of PDProxy"),
    ],
)
def test_wrong_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        build_pd_openai_app(deep_merge({"prefill_config": side(), "decode_config": side()}, change))


@pytest.mark.parametrize(
    ("where", "reserved"),
    [
        ({"experimental_configs": {"stepring": {"device": "cpu"}}}, {"num_cpus": 6}),
        ({"accelerator_config": {"kind": "cpu"}}, {"num_cpus": 6}),
        ({"accelerator_type": "A100"}, {"num_gpus": 6, "accelerator_type": "A100"}),
        ({"accelerator_type": "Ascend910B"}, {"resources": {"NPU": 6}}),
    ],
)
def test_a_replica_reserves_a_device_for_each_worker(where, reserved):
    parsed = LLMConfig(**side(tensor_parallel_size=2, data_parallel_size=3, seed=1), **where)
    settings = parsed.settings("decode")
    assert (settings["tp"], settings["dp"], settings["backend_options"]) == (2, 3, {"seed": 1})
    assert parsed.actor_options(settings).items() >= reserved.items()


def test_a_revision_and_a_template_become_the_daemons_settings():
    declared = {"revision": "v2", "chat_template": "/etc/chat.jinja"}
    settings = LLMConfig(**side(**declared)).settings("decode")
    assert settings.items() >= declared.items()
    assert "backend_options" not in settings


def test_the_example(cluster):
    command = [sys.executable, "-m", "ray.serve.scripts", "run", "--non-blocking", EXAMPLE]
    subprocess.run([*command, "--address", cluster], check=True, timeout=START_TIMEOUT)
    api = Api(ADDRESS, model="smollm2")
    wait_for(api.is_healthy, START_TIMEOUT)
    wait_for_a_transfer(api)

    (decode,) = daemons("decode")
    before = status(decode).kv_transfer.pulls_ok
    messages = [{"role": "user", "content": "What is a ring buffer?"}]
    answer = api.chat(messages, 12).choices[0].message.content
    assert status(decode).kv_transfer.pulls_ok == before + 1
    tokenizer = AutoTokenizer.from_pretrained(smollm2())
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert answer == tokenizer.decode(Reference(smollm2()).greedy(prompt, 12))
    delete("llm", "prefill", "decode")


def test_own_classes_and_killed_replicas(cluster, model, tmp_path):
    on_the_node = {"experimental_configs": {"stepring": {"insecure": True}}}
    (tmp_path / "prefill.yaml").write_text(yaml.safe_dump(side(model.folder) | on_the_node))
    args = {
        "prefill_config": str(tmp_path / "prefill.yaml"),
        "decode_config": LLMConfig(**side(model.folder, data_parallel_size=2)),
        "proxy_cls_config": {
            "proxy_cls": "tests.integration.ray_classes:PrefixingProxy",
            "proxy_extra_kwargs": {"prefix": model.encode("Once ")},
        },
        "proxy_deployment_config": {"ray_actor_options": {"num_cpus": 0.25}},
        "ingress_cls_config": {
            "ingress_cls": GreetingIngress,
            "ingress_extra_kwargs": {"greeting": "hello", "api_key": "sesame"},
        },
    }
    serve.run(build_pd_openai_app(args), name="own")
    api = Api(ADDRESS, "sesame")
    assert api.fetch("/greeting") == (200, "hello")
    assert Api(ADDRESS).fetch("/v1/models")[0] == 401
    assert api.complete("upon", 20).choices[0].text == model.greedy("Once upon", 20)
    assert ask(api, "/live", **{"X-Request-Id": "trace-1"})[:2] == (200, "trace-1")
    scraped = scrape(api)
    assert total_of(scraped, "vllm:generation_tokens_total") == 20
    assert total_of(scraped, "http_requests_total", handler="/v1/completions") == 1
    assert len({sample.labels["replica"] for sample in scraped.samples}) == 1
    assert [status(daemons(role)[0]).info.dp_groups for role in ("prefill", "decode")] == [1, 2]
    total, free = ray.cluster_resources(), ray.available_resources()
    assert [total[each] - free[each] for each in ("CPU", "memory")] == [1 + 2 + 0.25, 1000]

    wait_for_a_transfer(api)
    adapter = make_adapter(model.reference, tmp_path / "tuned", **KINDS["wide"])
    for role in "decode", "prefill":
        with Client(address_of(daemons(role)[0])) as client:
            client.load_lora("tuned", adapter.folder)
    before = status(daemons("decode")[0]).kv_transfer.pulls_ok
    api.complete("upon", 2, model="tuned")
    assert status(daemons("decode")[0]).kv_transfer.pulls_ok == before + 1

    for role in "decode", "prefill":
        (daemon,) = daemons(role)
        left = family(daemon)
        stream = api.complete("upon", 1500, stream=True, logprobs=0)
        daemon.parent().kill()
        model.assert_whole("Once upon", list(stream), 1500)
        assert status(daemons("decode")[0]).groups[0].steps, "the stream did not have to move"
        wait_for(lambda left=left: all(map(is_gone, left)))
        # The adapter has gone with the replica, and this route asks none.
        wait_for(lambda: api.fetch("/tokenize", {"model": "tuned", "prompt": "a"})[0] == 404)
        wait_for_a_transfer(api)
        assert len(daemons(role)) == 1
    delete("own", "prefill", "decode")


def test_replicas_with_different_weights_never_both_serve(cluster, model, tmp_path):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    two = config(folder) | {"deployment_config": {"num_replicas": 2}}
    serve.run(build_openai_app({"llm_configs": [two]}), name="mixed")
    api, expected = Api(ADDRESS), model.greedy("upon", 20)
    assert api.complete("upon", 20).choices[0].text == expected

    def replace(daemon):
        daemon.kill()
        wait_for(lambda: len(set(daemons("standard")) - {daemon}) == 2, START_TIMEOUT)
        (new,) = set(daemons("standard")) - set(firsts) - set(seconds)
        with Client(address_of(new)) as client:
            client.wait_healthy(START_TIMEOUT)
        wait_for(lambda: serve.status().applications["mixed"].status == "RUNNING", START_TIMEOUT)
        seconds.append(new)

    firsts, seconds = daemons("standard"), []
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor[::-1].copy() for name, tensor in tensors.items()}, folder / "new")
    (folder / "new").rename(folder / "model.safetensors")
    replace(firsts[0])
    with api.complete("keeps the first busy", 4000, stream=True):
        for _ in range(8):
            assert api.is_healthy()
            assert api.complete("upon", 20).choices[0].text == expected
    assert not status(seconds[0]).groups[0].steps

    replace(firsts[1])
    assert api.complete("upon", 20).choices[0].text != expected
    delete("mixed", "standard")


def test_replicas_serve_on_through_a_weights_update(cluster, model, tmp_path):
    two = config(model.folder) | {
        "deployment_config": {"num_replicas": 2},
        "experimental_configs": {"stepring": {"weights_dir": str(tmp_path)}},
    }
    serve.run(build_openai_app({"llm_configs": [two]}), name="updated")
    api, updated = Api(ADDRESS), model.with_other_weights(tmp_path / "updated")
    old, new = (each.greedy("upon", 8) for each in (model, updated))

    def texts(n):
        return {each.text for each in api.complete("upon", 8, n=n).choices}

    def update(daemon):
        with Client(address_of(daemon)) as client:
            client.update_weights(updated.folder)

    first, second = daemons("standard")
    assert texts(4) == {old}
    update(first)
    for expected in old, new:
        wait_for(lambda expected=expected: texts(1) == {expected})
    for _ in range(4):
        assert texts(4) in ({old}, {new})
    update(second)
    assert texts(4) == {new}
    delete("updated", "standard")


def test_the_plain_builder(cluster, model):
    npus = {"runtime_env": {"env_vars": {"ASCEND_RT_VISIBLE_DEVICES": "3,10,0,2"}}}
    serve.run(build_openai_app({"llm_configs": [config(model.folder) | npus]}), name="plain")
    api = Api(ADDRESS)
    assert_gives_reference_text(api, model)
    ends = {"stop_token_ids": [511]}  # this model has no token of its own for that
    options = {"tools": [WE], "tool_choice": WE, "extra_body": ends | {"cache_salt": "a"}}
    [call] = (
        api.chat([{"role": "user", "content": "Who?"}], 99, **options).choices[0].message.tool_calls
    )
    assert call.function.to_dict() == {"name": "we", "arguments": "{}"}
    echoed = api.complete("upon", 0, echo=True, logprobs=0).choices[0].logprobs
    assert [each is None for each in echoed.token_logprobs] == [True, False, False, False]
    assert api.fetch("/tokenize", {"prompt": "upon"})[1]["tokens"] == model.encode("upon")
    status_code, answer = api.fetch("/v1/completions", {"model": NAME, "prompt": [512]})
    assert (status_code, answer["error"]["param"]) == (400, "prompt")

    (daemon,) = daemons("standard")
    assert daemon.environ()["ASCEND_RT_VISIBLE_DEVICES"] == "0,2,3,10"
    before = status(daemon).groups[0].steps
    api.complete("a", 4000, stream=True).close()
    wait_for(lambda: api.requests == 0)
    api.complete([1] * 4095, 1)  # which has to wait for the other's blocks
    assert status(daemon).groups[0].steps - before < 4000

    replica = daemon.parent()
    daemon.kill()
    assert api.complete("again", 20).choices[0].text == model.greedy("again", 20)
    assert is_gone(replica.pid)
    delete("plain", "standard")
