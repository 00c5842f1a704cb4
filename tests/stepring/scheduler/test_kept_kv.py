"""What the planner computes again after a fault."""

import pytest

from tests.stepring.scheduler.pipeline import Pipeline
from tests.stepring.scheduler.support import expected_output, make_info

PROMPT = [1, 2, 3] * 6


def computed(pipeline):
    return sum(result.computed_tokens for result in pipeline.results)


@pytest.mark.parametrize("steps", [1, 2, 6])
@pytest.mark.parametrize("ran", [0, 1, 2])
def test_no_answered_token_is_computed_twice(steps, ran):
    pipeline = Pipeline(make_info(16), max_step_tokens=7, prefix_caching=False)
    outputs = pipeline.add(PROMPT, max_tokens=12)
    pipeline.run(steps)
    pipeline.send()
    pipeline.kill(ran, fault="a worker died")
    pipeline.run()
    assert outputs.tokens == expected_output(PROMPT, 12, None)
    assert computed(pipeline) == len(PROMPT) + 11
    assert (pipeline.planner.counters.reclaims, pipeline.planner.counters.recomputes) == (1, 0)


@pytest.mark.parametrize(("lost", "hits"), [(None, 16), (2, 8), (0, 0)])
def test_the_prefix_cache_is_kept_up_to_a_block_that_was_lost(lost, hits):
    pipeline = Pipeline(make_info(16))
    running = pipeline.add(PROMPT, max_tokens=9)
    pipeline.run(2)
    if lost is not None:
        pipeline.kept.device[lost], pipeline.backend.blocks[lost] = 3, 7
    pipeline.kill()
    pipeline.planner.abort(running.id)
    later = pipeline.add(PROMPT, max_tokens=9)
    pipeline.run()
    assert later.tokens == expected_output(PROMPT, 9, None)
    assert pipeline.planner.counters.prefix_hit_tokens == hits


@pytest.mark.parametrize("in_its_swap_in", [False, True])
def test_a_swapped_request_goes_on_from_the_host(in_its_swap_in):
    pipeline = Pipeline(make_info(6, 8), depth=1, prefix_caching=False)
    planner, prompts = pipeline.planner, [[1] * 5, [2] * 5]
    outputs = [pipeline.add(prompt, max_tokens=14) for prompt in prompts]
    while not (outputs[0][-1:] and outputs[0][-1].finish_reason) and (
        in_its_swap_in or not planner.counters.swaps
    ):
        pipeline.run(1)
    assert planner.counters.swaps == 1
    pipeline.send()
    pipeline.kill(ran=2)
    pipeline.run()
    assert [each.tokens for each in outputs] == [expected_output(p, 14, None) for p in prompts]
    assert computed(pipeline) == 2 * (5 + 13)
    assert planner.kv_cache.host.num_free == 8
