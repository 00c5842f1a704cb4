"""The private parts of vLLM that the plug-in overrides or sets, where a change would be silent."""

import inspect

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request

from tests.integration.vllm_plugin.support import greedy
from tests.integration.vllm_plugin_support import core_of


def parameters(function):
    """Those that it needs."""
    _, *rest = inspect.signature(function).parameters.values()
    return " ".join(each.name for each in rest if each.default is each.empty)


def test_the_methods_that_the_scheduler_overrides(engine):
    ours = type(core_of(engine()).scheduler)
    names = [name for name, each in vars(ours).items() if callable(each) and name != "__init__"]
    assert {name: parameters(getattr(ours.__base__, name)) for name in names} == {
        "add_request": "request",
        "schedule": "",
        "update_from_output": "scheduler_output model_runner_output",
        "_update_request_with_output": "request new_token_ids",
        "_preempt_request": "request timestamp",
        "_free_request": "request",
    }


def test_the_state_that_the_plugin_sets(engine):
    scheduler = core_of(engine()).scheduler
    made_by_vllm = type(scheduler).__base__(
        scheduler.vllm_config,
        scheduler.kv_cache_config,
        scheduler.structured_output_manager,
        scheduler.block_size,
    )
    for owner, names in (
        (made_by_vllm, "num_lookahead_tokens finished_req_ids"),
        (made_by_vllm.kv_cache_manager.block_pool, "num_gpu_blocks"),
        (type(scheduler.structured_output_manager), "grammar_init"),
        (
            Request("a", [1], greedy(1), None),
            "num_computed_tokens num_output_placeholders async_tokens_to_discard cache_salt "
            "structured_output_request",
        ),
    ):
        assert set(names.split()) <= set(vars(owner))


def test_the_methods_that_the_front_end_wraps():
    assert parameters(InputProcessor.__init__) == "vllm_config"
    assert parameters(InputProcessor.process_inputs).startswith("request_id prompt params ")
    assert inspect.isasyncgenfunction(inspect.unwrap(AsyncLLM.generate))
