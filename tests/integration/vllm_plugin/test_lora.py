"""vLLM's adapters in the daemon's slots, compared with transformers on merged weights."""

import pytest
from vllm.lora.request import LoRARequest

from tests.daemon import run_daemon
from tests.integration.vllm_plugin.support import (
    BLOCK,
    TINY,
    finish,
    generate,
    greedy,
    make_adapter,
    prompt,
    run_steps,
    start_request,
    tokens,
)
from tests.integration.vllm_plugin_support import run_engine


@pytest.fixture(scope="module")
def daemon(tiny_llama):
    with run_daemon(tiny_llama, overlap=True, max_loras=2, **TINY) as daemon:
        yield daemon


@pytest.fixture
def llm(tiny_llama, daemon):
    with run_engine(tiny_llama, daemon.address, enable_lora=True) as llm:
        yield llm
    for name in loaded(daemon):
        daemon.client.unload_lora(name, force=True)


def loaded(daemon):
    return [each.name for each in daemon.client.list_loras().adapters]


def test_more_adapters_than_slots(llm, reference, sent, tmp_path):
    models = [reference, *(make_adapter(reference, tmp_path / str(n), n) for n in (1, 2, 3))]
    loras = [None, *(LoRARequest(f"tuned {n}", n, str(tmp_path / str(n))) for n in (1, 2, 3))]
    outputs = tokens(llm, [prompt(20)] * 8, greedy(8), lora_request=loras * 2)
    assert len(set(map(tuple, outputs))) == 4
    for model, output in zip(models * 2, outputs, strict=True):
        model.assert_greedy(prompt(20), output)
    batches = [getattr(message, "new_sequences", ()) for message, _ in sent]
    assert max(len({new.adapter.name for new in each} - {""}) for each in batches) == 2


def test_an_adapter_that_is_replaced_shares_no_kv_with_the_old(llm, reference, tmp_path):
    old, lora = make_adapter(reference, tmp_path, 1), LoRARequest("tuned", 1, str(tmp_path))
    start_request(llm, "old", prompt(20), greedy(40), lora_request=lora)
    run_steps(llm, 3)
    new = make_adapter(reference, tmp_path, 2)
    assert llm.llm_engine.add_lora(lora)
    start_request(llm, "new", prompt(20), greedy(8), lora_request=lora)
    results = finish(llm)
    for name, model in ("old", old), ("new", new):
        assert results[name].outputs[0].finish_reason == "length"
        model.assert_greedy(prompt(20), results[name].outputs[0].token_ids)
    (again,) = generate(llm, [prompt(20)], greedy(1), lora_request=lora)
    assert again.num_cached_tokens == 2 * BLOCK


def test_an_adapter_that_the_daemon_loses_is_loaded_again(llm, daemon, reference, tmp_path):
    model, lora = make_adapter(reference, tmp_path, 1), LoRARequest("tuned", 1, str(tmp_path))
    for outcome in "length", "error":
        start_request(llm, "a", prompt(20), greedy(60), lora_request=lora)
        run_steps(llm, 3)
        if outcome == "error":
            make_adapter(reference, tmp_path, 2)
        daemon.client.unload_lora(*loaded(daemon), force=True)
        (output,) = finish(llm)["a"].outputs
        assert output.finish_reason == outcome
        model.assert_greedy(prompt(20), output.token_ids)
    assert "'tuned' changed while it was running" in output.stop_reason


def test_adapters_that_are_not_ours_or_are_pinned_stay(llm, daemon, reference, tmp_path):
    make_adapter(reference, tmp_path, 1)
    first, second = (LoRARequest(str(n), n, str(tmp_path)) for n in (1, 2))
    missing = LoRARequest("missing", 3, str(tmp_path / "missing"))
    daemon.client.load_lora("the operator's", tmp_path)
    bad, good = generate(llm, [prompt(3)] * 2, greedy(2), lora_request=[missing, first])
    assert str(tmp_path / "missing") in bad.outputs[0].stop_reason
    assert good.outputs[0].finish_reason == "length"

    assert llm.llm_engine.pin_lora(1)
    (refused,) = generate(llm, [prompt(3)], greedy(2), lora_request=second)
    assert "max-loras" in refused.outputs[0].stop_reason.replace("_", "-")
    assert llm.llm_engine.remove_lora(1)
    assert 1 not in llm.llm_engine.list_loras()
    assert loaded(daemon) == ["the operator's"]


def test_a_daemon_that_takes_no_adapters(tiny_llama):
    with (
        run_daemon(tiny_llama, max_loras=0, **TINY) as daemon,
        pytest.raises(ValueError, match="--enable-lora needs a daemon that takes adapters"),
        run_engine(tiny_llama, daemon.address, enable_lora=True),
    ):
        pass


def test_declared_adapters_leave_slots_for_vllms(tiny_llama, reference, tmp_path):
    model, lora = make_adapter(reference, tmp_path, 1), LoRARequest("tuned", 1, str(tmp_path))
    with (
        run_daemon(tiny_llama, lora_modules=f"tuned={tmp_path}", **TINY) as daemon,
        run_engine(tiny_llama, daemon.address, enable_lora=True) as llm,
    ):
        model.assert_greedy(prompt(20), *tokens(llm, [prompt(20)], greedy(8), lora_request=lora))
        assert loaded(daemon)[0] == "tuned"
