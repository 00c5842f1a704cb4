"""A prefill daemon and two decode daemons. The later tests take them down, one after another."""

from contextlib import ExitStack

import openai
import pytest

from tests.daemon import START_TIMEOUT, run_daemon, wait_for
from tests.executor.lora.support import KINDS, load, make_adapter, unload_all
from tests.stepring.gateway.support import NAME, assert_gives_reference_text, run_gateway


@pytest.fixture(scope="module")
def daemons(model, tmp_path_factory):
    settings = {"model_name": NAME, "block_size": 16, "kv_blocks": 512, "wait": False}
    settings["weights_dir"] = tmp_path_factory.getbasetemp()
    with ExitStack() as stack:
        yield [
            stack.enter_context(run_daemon(model.folder, role=role, **settings))
            for role in ("prefill", "decode", "decode")
        ]


@pytest.fixture(scope="module")
def api(daemons):
    """It starts before its daemons are ready."""
    prefill, *decodes = (daemon.address for daemon in daemons)
    with run_gateway(decodes, [prefill], ["--wait", 1]) as api:
        yield api


def steps(daemon):
    return daemon.client.status().groups[0].steps


def pulls(daemon):
    return daemon.client.status().kv_transfer.pulls_ok


def test_prefill_and_decode_give_transformers_text(api, model, daemons):
    assert_gives_reference_text(api, model)
    assert sum(map(pulls, daemons[1:])) >= 2  # a prompt that comes again may be cached there
    with pytest.raises(openai.BadRequestError):
        api.complete([99999], 1)
    assert api.fetch("/health")[1]["prefill_fallbacks"] == 0


def test_requests_go_to_the_idle_one_and_then_to_their_prefix(api, daemons):
    _, first, second = daemons
    prompt = "A long preamble that several questions share. " * 3
    before = steps(second)
    with api.complete("x", 4000, stream=True):
        api.complete(prompt, 30)
        assert steps(second) - before >= 29
    wait_for(lambda: api.requests == 0)
    wait_for(lambda: not first.client.status().groups[0].requests_in_flight)
    before = steps(first)
    api.complete(prompt + "Why?", 30)
    assert steps(first) == before


def test_an_adapter_is_a_model_and_goes_where_it_is_loaded(api, model, daemons, tmp_path):
    prefill, _, second = daemons
    made = make_adapter(model.reference, tmp_path, **KINDS["wide"])
    for daemon in prefill, second:
        load(daemon, "tuned", made.folder)
    assert {each.id: each.parent for each in api.openai.models.list()} == {
        NAME: None,
        "tuned": NAME,
    }
    answer = api.complete("tune", 20, model="tuned", logprobs=0)
    made.reference.assert_greedy(model.encode("tune"), model.ids(answer.choices[0].logprobs.tokens))
    assert answer.model == "tuned"
    assert answer.choices[0].text != model.greedy("tune", 20)
    unload_all(second)
    with pytest.raises(openai.NotFoundError):
        api.complete("tune", 1, model="tuned")


def test_daemons_serve_on_through_a_weights_update_and_no_request_mixes(
    api, model, daemons, tmp_path
):
    _, first, second = daemons
    updated = model.with_other_weights(tmp_path / "updated")
    old, new = (each.greedy("which", 8) for each in (model, updated))
    assert old != new

    def texts(**options):
        return {each.text for each in api.complete("which", 8, **options).choices}

    # It goes to the first, as the earlier of two idle ones.
    stream = api.complete("x", 300, stream=True, logprobs=0)
    first.client.update_weights(updated.folder)
    model.assert_whole("x", list(stream), 300)
    wait_for(lambda: texts() == {new})
    with api.complete("keeps the first busy", 4000, stream=True):
        assert texts() == {old}
        assert texts(n=6) in ({old}, {new})
    assert texts(n=6) in ({old}, {new})

    second.client.update_weights(updated.folder)
    assert texts(n=6) == {new}
    for daemon in first, second:
        daemon.client.update_weights(model.folder)
    assert texts(n=6) == {old}
    assert "stays with the model" not in api.log()


def test_without_prefill(api, model, daemons):
    before = api.fetch("/health")[1]["prefill_fallbacks"]
    daemons[0].kill()
    for prompt in "alone", "still alone":
        assert api.complete(prompt, 20).choices[0].text == model.greedy(prompt, 20)
    assert api.fetch("/health")[1]["prefill_fallbacks"] == before + 2


def test_a_stream_moves_off_a_dead_instance(api, daemons):
    _, first, second = daemons
    options = {"temperature": 1, "seed": 5, "frequency_penalty": 1}
    expected = api.complete("go", 500, **options).choices[0].text
    before = steps(second)
    stream = api.complete("go", 500, stream=True, **options)
    start = [next(stream) for _ in range(20)]
    first.kill()
    assert "".join(chunk.choices[0].text for chunk in [*start, *stream]) == expected
    assert 0 < steps(second) - before < 490


def test_with_none_up_and_then_one_back(api, model, daemons):
    _, first, second = daemons
    stream = api.complete("go", 4000, stream=True)
    second.kill()
    with pytest.raises(openai.APIError, match="no instance of tiny has been up for 1 s"):
        list(stream)
    assert (
        api.fetch("/health")[0]
        == api.fetch("/v1/completions", {"model": NAME, "prompt": "a"})[0]
        == 503
    )
    first.start()
    wait_for(api.is_healthy, START_TIMEOUT)
    assert api.complete("back", 20).choices[0].text == model.greedy("back", 20)
