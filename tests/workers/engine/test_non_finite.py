"""What the runner remembers of the blocks that a failed row wrote."""

import pytest

from stepring.v1 import executor_pb2 as pb
from tests.conformance.support import sequence
from tests.daemon import prefill
from tests.stepring.scheduler.support import make_info, make_runner, next_token

POISON = 10
BROKEN, GOOD = [1, 2, 3, 4, 5, POISON, 6, 7, 8], [4, 3, 2, 1, 0]


@pytest.fixture(params=[False, True], ids=["in step", "overlap"])
def run(request):
    """Gives the last request's result. No pass is read before it has to be."""
    runner = make_runner(make_info(8), request.param)
    runner._backend.poison = POISON

    def run(*requests):
        for each in requests:
            kind = "step" if isinstance(each, pb.Step) else "cleanup"
            response = runner.start(pb.RunRequest(**{kind: each}))
        runner.drain()
        return response.result

    return run


def test_only_the_blocks_of_the_failed_row_are_void(run):
    first = prefill(sequence(0, BROKEN, [0, 1, 2]))
    first.token_counts[0] = 4
    [error] = run(first, pb.Step(sequence_ids=[0], token_counts=[4])).refused
    assert (error.sequence_id, error.code) == (0, pb.CODE_DATA_LOSS)

    result = run(prefill(sequence(1, BROKEN[:5], [0, 3], 4), sequence(2, BROKEN[:6], [0, 1], 5)))
    assert result.token_ids == [next_token(BROKEN[:5])]
    assert [(e.sequence_id, e.code) for e in result.refused] == [(2, pb.CODE_FAILED_PRECONDITION)]


@pytest.mark.parametrize("how", ["a copy", "a row"])
def test_a_block_that_is_filled_anew_before_the_failure_is_known_stays_good(run, how):
    start = [prefill(sequence(0, BROKEN, [0, 1, 2]), sequence(1, GOOD, [3, 4]))]
    start.append(pb.Cleanup(sequence_ids=[0]))
    if how == "a copy":
        copy = pb.BlockPairs(sources=[3], targets=[1])
        refill = prefill(sequence(2, GOOD, [1, 5], 4), copy=copy)
    else:
        refill = prefill(sequence(2, GOOD, [1, 5]))
    result = run(*start, refill, pb.Step(sequence_ids=[2]))
    assert result.token_ids == [next_token([*GOOD, next_token(GOOD)])]
