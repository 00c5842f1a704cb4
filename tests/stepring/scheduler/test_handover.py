"""A prefill and a decode planner, whose leases, pulls, aborts and faults come in any order."""

from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor.dispatch.pulled_blocks import PulledBlocks
from stepring import Handover, Output
from stepring.scheduler.handover import HandoverPlanner
from stepring.v1 import executor_pb2 as pb
from tests.stepring.scheduler.support import (
    BLOCK_SIZE,
    expected_output,
    make_info,
    make_runner,
    requests,
)


class Side:
    """Its steps run only when they are answered, which is as late as a real one may."""

    def __init__(self, info):
        self.planner, self.info = HandoverPlanner(info, max_step_tokens=9, iterations=2), info
        self.restart()

    def restart(self):
        self.planner.lose_kv()
        self.runner, self.sent, self.exports = make_runner(self.info), deque(), {}
        self.pulled = PulledBlocks()

    @property
    def memory(self):
        return self.runner._backend.blocks

    def tick(self):
        while self.planner.steps_in_flight < 3 and (messages := self.planner.plan()):
            self.sent += messages
        if not self.sent:
            return
        if isinstance(message := self.sent.popleft(), pb.Export):
            self.exports[handle := str(message.id)] = message
            self.planner.on_exported(message.id, pb.RunResponse(handle=handle))
            return
        self.runner.validator.leased = {b for each in self.exports.values() for b in each.block_ids}
        if news := self.pulled.take_news():
            self.runner.tables.apply_pulls(news)
        response = self.runner.run(pb.RunRequest(**{type(message).__name__.lower(): message}))
        assert not response.HasField("error")
        assert not response.result.refused
        if response.HasField("result"):
            self.planner.apply(response.result)

    def end_lease(self, handle):
        if export := self.exports.pop(handle, None):
            self.planner.on_lease_end(export.id)


class Job:
    def __init__(self, request, prefill, decode):
        self.request, self.outputs, self.aborted = request, [], False
        self._prefill, self._decode, self._ids = prefill.planner, decode.planner, {}

    def start(self):
        sampling = pb.Sampling(max_tokens=1)
        self._ids[self._prefill] = self._prefill.add(
            self.request["prompt"], sampling, self._hear, on_export=self._hear
        )

    def abort(self):
        self.aborted = True
        for planner, id_ in self._ids.items():
            planner.abort(id_)

    def _hear(self, news):
        if isinstance(news, Output):
            self._first = news.token_ids
        elif not (self.aborted or self._decode in self._ids):
            handover = (
                Handover(handle=news, token_ids=self._first) if isinstance(news, str) else None
            )
            each = self.request
            sampling = pb.Sampling(max_tokens=each["max_tokens"], stop_token_ids=[each["stop"]])
            self._ids[self._decode] = self._decode.add(
                each["prompt"], sampling, self._take, handover=handover
            )

    def _take(self, output):
        self.outputs.append(output)
        self._prefill.abort(self._ids[self._prefill])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(requests, min_size=1, max_size=8),
    st.builds(make_info, st.integers(4, 10), st.just(0), st.just(3)),
    st.builds(make_info, st.integers(6, 12), st.integers(0, 4), st.sampled_from([0, 3])),
    st.integers(1, 3),
    st.dictionaries(st.integers(0, 40), st.sampled_from(["prefill", "decode", "pull"]), max_size=4),
    st.integers(1, 5),
)
def test_every_request_gets_its_own_tokens_and_every_block_comes_back(
    requests, prefill_info, decode_info, batches, faults, pull_ticks
):
    decode_info.limits.overlapping_steps = batches
    prefill, decode = Side(prefill_info), Side(decode_info)
    jobs, pulls = [Job(each, prefill, decode) for each in requests], deque()
    for tick in range(600):
        for job in jobs:
            if job.request["arrives"] == tick:
                job.start()
            if job.request["aborts"] == tick:
                job.abort()
        prefill.tick()
        decode.tick()
        for handle in prefill.planner.take_releases():
            prefill.end_lease(handle)
        for pull in decode.planner.take_due_pulls():
            pulls.append(pull)
            item, export = pull.item, prefill.exports.get(pull.item.handle)
            source = export.block_ids[item.start_token // BLOCK_SIZE :] if export else None
            decode.memory[item.block_ids] = prefill.memory[source] if export else 200
            pull.failure = None if export else "stale"
            pull.pulled = decode.pulled
        if pulls and tick % pull_ticks == 0:
            pull = pulls.popleft()
            if not (failure := pull.failure or (faults.get(tick) == "pull" and "damaged")):
                item = pull.item
                with pull.pulled.writing(
                    item.block_ids, item.end_token - item.start_token, BLOCK_SIZE
                ):
                    prefill.end_lease(item.handle)
            decode.planner.on_pulled(pull, failure or None)
        if side := {"prefill": prefill, "decode": decode}.get(faults.get(tick)):
            side.restart()
        busy = (len(s.planner) or s.sent or s.planner.leases for s in (prefill, decode))
        if tick > 40 and not any(busy):
            break

    for job in jobs:
        each, tokens = job.request, [token for part in job.outputs for token in part.token_ids]
        expected = expected_output(each["prompt"], each["max_tokens"], each["stop"])
        assert tokens == (expected[: len(tokens)] if job.aborted else expected)
        if not job.aborted:
            assert job.outputs[-1].finish_reason == ("stop" if each["stop"] in tokens else "length")
    for side in prefill, decode:
        assert side.planner.kv_cache.device.num_free == side.info.kv.device_blocks


def test_a_handover_of_other_weights_is_computed_again():
    decode, outputs = Side(make_info(8)), []
    stale = Handover(handle="1", token_ids=[0], weights_fingerprint="others")
    decode.planner.add([1, 2], pb.Sampling(max_tokens=1), outputs.append, handover=stale)
    decode.tick()
    assert [each.token_ids for each in outputs] == [expected_output([1, 2], 1, None)] != [[0]]
    assert (decode.planner.counters.pull_fallbacks, decode.planner.pulls) == (1, {})


@pytest.mark.parametrize(
    ("requests", "sizes"), [(1, [1]), (5, [3, 2]), (11, [4, 4]), (13, [4, 4, 4])]
)
def test_a_pipeline_gets_a_batch_for_each_stage_and_one_more_if_all_are_full(requests, sizes):
    info = make_info(64)
    info.limits.overlapping_steps, info.parallel.pp = 3, 2
    planner = HandoverPlanner(info)
    for _ in range(requests):
        planner.add([1], pb.Sampling(max_tokens=9), lambda _: None)
    rows = [list(planner.plan()[-1].sequence_ids) for _ in sizes * 2]
    assert rows[: len(sizes)] == rows[len(sizes) :]
    assert [len(each) for each in rows] == sizes * 2
    assert planner.busy_batches == len(sizes)


def test_overlapping_batches_share_no_sequence():
    info = make_info(16)
    info.limits.overlapping_steps = 2
    planner = HandoverPlanner(info)
    for token in range(4):
        planner.add([token], pb.Sampling(max_tokens=9), lambda _: None)
    rows = [list(planner.plan()[-1].sequence_ids) for _ in range(4)]
    assert rows == [[1, 2], [3, 4]] * 2
