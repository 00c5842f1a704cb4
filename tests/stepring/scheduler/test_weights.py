"""No request or cached prefix has something of two sets of weights."""

import grpc
import pytest

from stepring import StepringError
from stepring.identity.parts import WEIGHTS
from tests.stepring.scheduler.pipeline import Pipeline
from tests.stepring.scheduler.support import make_info


def serving(weights, updates=0, config="one", blocks=16):
    info = make_info(blocks)
    info.model.weights_fingerprint, info.model.weights_updates = weights + config, updates
    info.model.identity_parts.update({WEIGHTS: weights, "the model's config": config})
    return info


def made_by(outputs):
    return {output.weights_fingerprint for output in outputs}


def test_requests_that_have_begun_finish_and_the_others_wait():
    pipeline = Pipeline(serving("a", blocks=6))
    planner = pipeline.planner
    running, preempted, queued = (
        pipeline.add([n] * 9 if n == 3 else [n], max_tokens=16) for n in (1, 2, 3)
    )
    while not planner.counters.preemptions:
        pipeline.run(1)
    assert not queued
    planner.waiting.hold(queued_too=True)
    late = pipeline.add([1] * 5, max_tokens=3)
    pipeline.run()
    assert (len(running.tokens), len(preempted.tokens), queued, late) == (16, 16, [], [])
    assert (planner.active, len(planner)) == (0, 2)

    pipeline.reopen(serving("b", updates=1, blocks=6))
    hits = planner.counters.prefix_hit_tokens
    again = pipeline.add([1, *running.tokens], max_tokens=1)
    pipeline.run()
    assert (made_by(running + preempted), made_by(queued + late + again)) == ({"aone"}, {"bone"})
    assert planner.counters.prefix_hit_tokens == hits


def test_a_restart_that_undoes_an_update_fails_only_the_requests_that_have_tokens():
    pipeline = Pipeline(serving("b", updates=1), max_step_tokens=4)
    begun, prefilling = pipeline.add([1], max_tokens=9), pipeline.add([2] * 20, max_tokens=2)
    pipeline.run(2)
    pipeline.reopen(serving("a"))
    pinned = pipeline.add([3], extras={"weights_fingerprint": "bone", "is_pinned": True})
    pipeline.run()
    for error in begun[-1], pinned[-1]:
        assert (error.code, error.field) == (
            grpc.StatusCode.FAILED_PRECONDITION,
            "weights_fingerprint",
        )
    assert (len(prefilling.tokens), made_by(prefilling)) == (2, {"aone"})


@pytest.mark.parametrize("other", [serving("b"), serving("b", updates=1, config="two")])
def test_no_other_change_passes_for_an_update(other):
    with pytest.raises(StepringError, match="another model"):
        Pipeline(serving("a")).reopen(other)
