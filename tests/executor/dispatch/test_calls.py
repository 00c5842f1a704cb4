"""The rules that merge the ranks' replies and pair the groups' steps, without any process."""

import asyncio
import random
from itertools import permutations
from types import SimpleNamespace

import pytest

from executor.dispatch.batcher import Batcher
from executor.dispatch.lane import CallError, Lane
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Failure, Reply


def make_lane(ranks, absent=None):
    sent = []
    outlet = SimpleNamespace(post=lambda raw: sent.append(Call.FromString(raw)))
    return Lane(range(ranks), [outlet], absent or {}), sent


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


async def simulate(work, numbers):
    """Each group keeps two steps in flight, and is slower to send one than the daemon is."""
    lane, sent = make_lane(len(work))
    batcher = Batcher(lane, list(range(len(work))), 60, on_error=None)
    answers = [[] for _ in work]
    done = 0
    while True:
        for group in numbers.sample(range(len(work)), len(work)):
            while batcher.in_flight[group] < 2 and (index := len(answers[group])) < len(
                work[group]
            ):
                answers[group].append(batcher.submit(group, 1, b"%d" % index, work[group][index]))
        if done == len(sent):
            return sent, [[answer.result().run for answer in each] for each in answers]
        bodies = {request.group: request.body for request in sent[done].run.requests}
        for rank in range(len(work)):
            lane.deliver(rank, Reply(id=sent[done].id, run=bodies.get(rank, b"idle")))
        done += 1


@pytest.mark.parametrize("seed", range(30))
def test_every_request_runs_once_and_in_its_groups_order(seed):
    numbers = random.Random(seed)
    work = [numbers.choices([0, 1, 1, 4], k=numbers.randrange(20)) for _ in range(3)]
    sent, answers = asyncio.run(simulate(work, numbers))
    for group, passes in enumerate(work):
        expected = [b"%d" % index for index in range(len(passes))]
        ran = [(call, r) for call in sent for r in call.run.requests if r.group == group]
        assert [request.body for _, request in ran] == answers[group] == expected
        assert all(call.run.passes >= need for (call, _), need in zip(ran, passes, strict=True))


def test_busy_groups_share_their_passes():
    sent, _ = asyncio.run(simulate([[1] * 50] * 4, random.Random(0)))
    assert len(sent) <= 52
