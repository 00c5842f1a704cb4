"""Ranks die anywhere in a pipeline. What they then offer is what the answered requests wrote."""

import random
import signal
from array import array
from contextlib import suppress
from itertools import count

import pytest
import torch

from executor.dispatch.kept_kv import KeptKv
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Call, Spec
from tests.daemon import prefill
from tests.doubles import NullBackend
from workers.placement import Placement
from workers.rpc.handlers import Handlers

SIZE, BLOCKS, HOST_BLOCKS = 4, 12, 3


class Killed(BaseException):
    pass


class RecordingBackend(NullBackend):
    """A slot holds its token. A pass is killed after `writes_left` slots, and leaves NaN."""

    writes_left = -1

    def allocate(self, device_blocks):
        memory, self.kv_found = self.placement.store.segment("kv/blocks", BLOCKS * SIZE * 4)
        self.slots = torch.frombuffer(memory, dtype=torch.float32).view(BLOCKS, SIZE)
        self.blocks = self.slots.view(torch.uint8)
        layout = pb.KvLayout(block_bytes=SIZE * 4, dtype="float32")
        return pb.KvInfo(block_size=SIZE, device_blocks=BLOCKS, layout=layout)

    def forward(self, rows, feedback=None):
        for row in rows:
            sequence = row.sequence
            for position in range(sequence.computed, sequence.computed + row.count):
                slot = sequence.block_ids[position // SIZE], position % SIZE
                self.slots[slot] = sequence.token_ids[position] if self.writes_left else torch.nan
                if not self.writes_left:
                    raise Killed
                self.writes_left -= 1


@pytest.fixture(autouse=True)
def _no_signal_handler(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # this process is no worker


def start(placement=None):
    limits = pb.Limits(
        max_step_tokens=64, max_step_sequences=8, max_live_sequences=64, max_iterations=4
    )
    spec = Spec(backend=f"{__name__}:RecordingBackend", device="cpu", limits=limits)
    spec.tp, spec.cp, spec.vocab_size, spec.max_model_len = 1, 1, 10_000, 64
    worker = Handlers(spec, placement or Placement(0, 1, 0, 1, 0))
    worker.allocate(Call(allocate=pb.KvInfo(device_blocks=BLOCKS, host_blocks=HOST_BLOCKS)))
    return worker


def send(worker, id_, epoch, **request):
    reply = worker.run(Call(id=id_, run={"requests": [{"epoch": epoch, **request}]}))
    return pb.RunResponse.FromString(reply.run)


def random_steps(rng, how_many):
    """Each with the blocks that it may write from their start, on the device and on the host."""
    free, running, ids = list(range(BLOCKS)), {}, count(1)
    for _ in range(how_many):
        rng.shuffle(free)
        if len(free) < 4:
            ended = rng.choice(list(running))
            free += running.pop(ended)[0]
            yield pb.RunRequest(cleanup={"sequence_ids": [ended]}), [], []
            continue
        step, fresh = pb.Step(), []
        if rng.random() < 0.5:
            tokens, id_ = rng.choices(range(1, 9000), k=rng.randint(1, 8)), next(ids)
            table = [free.pop() for _ in range(3)]
            step.new_sequences.add(id=id_, token_ids=tokens, block_ids=table)
            running[id_] = [table, 0, len(tokens)]
        for id_, state in running.items():
            table, computed, known = state
            if computed < 3 * SIZE and rng.random() < 0.8:
                state[1] += (tokens := rng.randint(1, max(1, known - computed)))
                step.sequence_ids.append(id_)
                step.token_counts.append(tokens)
                fresh += table[-(-computed // SIZE) : -(-state[1] // SIZE)]
        for moves, sources, targets in (
            (step.swap_out, range(BLOCKS), range(HOST_BLOCKS)),
            (step.swap_in, range(HOST_BLOCKS), free),
        ):
            if rng.random() < 0.3:
                moves.sources.append(rng.choice(sources))
                moves.targets.append(rng.choice(targets))
        yield pb.RunRequest(step=step), [*fresh, *step.swap_in.targets], step.swap_out.targets


@pytest.mark.parametrize("seed", range(60))
def test_what_is_offered_was_written_by_answered_requests_on_every_rank(seed):
    rng, answered, group = random.Random(seed), 14, KeptKv()
    steps = list(random_steps(rng, answered + 3))
    truth, workers = start(), [start(), start()]
    for worker in truth, *workers:
        for id_, (request, _, _) in enumerate(steps[:answered], 1):
            response = send(worker, id_, 1, body=request.SerializeToString())
            assert not response.HasField("error")
            assert not response.result.refused
    group.on_submitted(1)
    group.on_answered(1)
    for worker in workers:
        worker.rank.backend.writes_left = rng.randrange(12)
        with suppress(Killed):
            for id_, (request, _, _) in enumerate(steps[answered:][: rng.randrange(4)], 100):
                send(worker, id_, 1, body=request.SerializeToString())

    for _ in range(rng.randint(1, 2)):  # a second fault may come before the Reclaim
        workers = [start(worker.rank.placement) for worker in workers]
        group.offer([worker.survey_kv(Call(survey_kv=answered)).counts for worker in workers])
    counts = group.reclaim(3)
    kept, _ = (send(worker, 200, 3, reclaim=counts).kept for worker in workers)

    written = truth.rank.kept
    at_risk = {id_ for _, blocks, _ in steps[answered:] for id_ in blocks}
    for block_id, tokens in enumerate(kept.device_tokens):
        assert tokens == written.device[block_id] or (block_id in at_risk and not tokens)
        for slots in (worker.rank.backend.slots[block_id] for worker in workers):
            assert torch.equal(slots[:tokens], truth.rank.backend.slots[block_id, :tokens])
            assert not tokens or slots.isfinite().all()
    at_risk = {id_ for _, _, blocks in steps[answered:] for id_ in blocks}
    for block_id, tokens in enumerate(kept.host_tokens):
        assert tokens == written.host[block_id] or (block_id in at_risk and not tokens)
    assert (len(kept.device_tokens), len(kept.host_tokens)) == (BLOCKS, HOST_BLOCKS)
    assert workers[0].rank.kept.snapshot() == (counts.device, counts.host)


def with_five_tokens():
    worker, new = start(), pb.NewSequence(id=1, token_ids=[1] * 5, block_ids=[3, 2])
    send(worker, 1, 1, body=pb.RunRequest(step=prefill(new)).SerializeToString())
    return worker


@pytest.mark.parametrize(
    ("error", "is_kept"), [("a kernel went wrong", True), ("CUDA error: uncorrectable ECC", False)]
)
def test_nothing_outlives_an_error_of_the_device(error, is_kept):
    worker = with_five_tokens()
    store = worker.rank.placement.store
    store.write("weights/0", b"weights")
    worker.rank.fail_step(RuntimeError(error))
    counts = start(worker.rank.placement).survey_kv(Call(survey_kv=1)).counts
    assert sum(array("I", counts.device)) == 5 * is_kept
    assert (bool(store.names("weights/")), not counts.why_not) == (is_kept, is_kept)


def test_a_group_that_has_never_had_a_request_costs_those_in_its_mesh_nothing():
    worker = start()
    assert worker.survey_kv(Call(survey_kv=0)).counts.why_not  # as at the start
    assert not start(worker.rank.placement).survey_kv(Call(survey_kv=9)).counts.why_not


def test_blocks_that_pulls_may_have_written_and_other_streams_kv_are_not_offered():
    found = [with_five_tokens().survey_kv(Call(survey_kv=1)).counts]
    group = KeptKv()
    group.on_submitted(1)
    group.on_answered(1)
    group.doubt([2])
    for epoch in 2, 3:  # the ranks have not heard of the first Reclaim
        group.offer(found)
        assert list(array("I", group.reclaim(epoch).device)[2:4]) == [0, 4]

    group.forget()  # a new stream
    group.on_submitted(4)
    group.offer(found)
    assert not group.reclaim(5).device
