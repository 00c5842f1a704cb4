"""The rules that pair the DP groups' steps."""

import asyncio
import random

import pytest

from executor.dispatch.batcher import Batcher
from stepring.v1.worker_pb2 import Reply
from tests.executor.dispatch.support import make_lane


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
