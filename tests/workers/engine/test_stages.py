"""A pipeline stage's runner against the plain one, on any requests, right or wrong."""

import random

import pytest
import torch

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import PullNews
from tests.conformance.support import sequence
from tests.daemon import prefill
from tests.stepring.scheduler.support import make_info
from tests.workers.engine.test_overlap import BLOCKS, Rank, random_requests
from workers.engine.stages.runner import StageRunner

POISON = 3


class Stage(Rank):
    def __init__(self, eagerness=0, poison=-1):
        super().__init__(False, eagerness, poison)
        self.backend.spec.pp = 3
        kv = make_info(BLOCKS, host_blocks=2).kv
        self.runner = StageRunner(self.backend, self.runner._mover, kv)

    def start(self, *steps):
        """Gives their results, which are filled in as they are read."""
        return [self.runner.start(pb.RunRequest(step=step)).result for step in steps]


@pytest.mark.parametrize("poison", [-1, POISON])
def test_stages_make_the_same_calls_whenever_their_tokens_come(poison):
    for seed in range(40):
        chance = random.Random(seed)
        requests = list(random_requests(chance))
        first, *others = (Stage(each, poison).serve(requests, chance) for each in (0, 0.5, 1))
        # Only a chunk behind one that fails makes a pipeline differ from a single rank.
        others += [Rank(False).serve(requests, chance)] * (poison < 0)
        for rank in others:
            assert rank.responses == first.responses, seed
            assert torch.equal(rank.backend.blocks, first.backend.blocks), seed
            assert rank.runner.tables.written.device == first.runner.tables.written.device, seed
        assert others[0].calls == others[1].calls == first.calls, seed


def test_a_step_waits_only_for_the_passes_that_it_needs():
    stage = Stage()
    results = stage.start(*(prefill(sequence(n, [1, 2, 4, 5], [n, 10 + n])) for n in range(3)))

    def answered():
        return [len(each.token_ids) for each in results]

    assert answered() == [0, 0, 0]
    stage.start(pb.Step(sequence_ids=[0]))
    assert answered() == [1, 0, 0]
    stage.start(prefill(sequence(3, [1, 2, 4, 5, 6], [1, 8], computed=4)))
    assert answered() == [1, 1, 0]
    stage.start(*(prefill(sequence(id_, [1], [id_])) for id_ in (4, 5)))
    assert answered() == [1, 1, 1], "and no more than one for each stage stay unsettled"


def test_chunks_follow_each_other_and_those_behind_a_failed_one_count_for_nothing():
    stage = Stage(poison=POISON)
    added = sequence(1, [1] * 4 + [POISON] + [1] * 11, [0, 1, 2, 3])
    chunk = pb.Step(sequence_ids=[1], token_counts=[4])
    results = stage.start(pb.Step(new_sequences=[added]), *[chunk] * 4)[1:]
    assert [name for name, _ in stage.calls] == ["forward"] * 4
    assert not any(each.token_counts for each in results)

    stage.runner.apply_pulls(PullNews(ended=[3], tokens=[2]))
    stage.runner.drain()
    assert [[error.code for error in each.refused] for each in results] == [
        [],
        [pb.CODE_DATA_LOSS],
        [],
        [],
    ]
    assert "after 8 tokens" in results[1].refused[0].message
    assert [list(each.skipped_ids) for each in results] == [[], [], [1], [1]]
    assert [each.computed_tokens for each in results] == [4, 4, 0, 0]
    assert stage.runner.tables.written.device[:4].tolist() == [4, 0, 0, 2]
