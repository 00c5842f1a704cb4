"""The rules that merge the ranks' replies."""

import asyncio
from itertools import permutations

import pytest

from executor.dispatch.lane import CallError
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Failure, Reply
from tests.executor.dispatch.support import make_lane


def test_a_late_reply_answers_no_newer_call():
    async def run():
        lane, sent = make_lane(1)
        with pytest.raises(CallError, match="rank 0 did not answer"):
            await lane.call(Call(), 0.001)
        newer = asyncio.create_task(lane.call(Call(), 60))
        await asyncio.sleep(0)
        for call, text in zip(sent, ["late", "its own"], strict=True):
            lane.deliver(0, Reply(id=call.id, message=text))
        return await newer

    assert [reply.message for reply in asyncio.run(run())] == ["its own"]


def test_a_poll_hears_every_rank_whatever_becomes_of_the_others():
    async def run():
        lane, sent = make_lane(4, absent={3: CallError(pb.CODE_UNAVAILABLE, "dead")})
        polling = asyncio.create_task(lane.poll(Call(), 0.05))
        await asyncio.sleep(0)
        lane.deliver(1, Reply(id=sent[0].id, failure=Failure(message="broken")))
        lane.deliver(0, Reply(id=sent[0].id, message="fine"))
        return await polling

    outcomes = asyncio.run(run())
    assert outcomes.pop(0).message == "fine"
    assert {rank: str(error) for rank, error in outcomes.items()} == {
        1: "rank 1: broken",
        2: "rank 2 did not answer in 0.05 s",
        3: "dead",
    }


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_a_reply_from_a_rank_that_was_given_up_on_does_not_undo_its_loss(order):
    lost = CallError(pb.CODE_UNAVAILABLE, "lost")

    async def run():
        lane, sent = make_lane(3, absent={2: lost})
        polling = asyncio.create_task(lane.poll(Call(), 60))
        await asyncio.sleep(0)
        for rank in order:
            lane.deliver(rank, Reply(id=sent[0].id))
        return await polling

    assert asyncio.run(run())[2] is lost
