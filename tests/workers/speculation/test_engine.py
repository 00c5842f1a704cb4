"""The runner with drafts, on a backend whose tokens depend on all of its KV."""

import random

import pytest
import torch

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Spec
from tests.daemon import tokens_by_row
from tests.doubles import NullBackend
from workers.engine.runner import Runner
from workers.engine.swap import BlockMover
from workers.placement import Placement
from workers.sampling.pending import Pending
from workers.sequence import NOT_FINITE

SIZE, VOCAB, IDS, EACH, MAX_LEN = 4, 13, 3, 16, 64
LIMITS = pb.Limits(
    max_step_sequences=4, max_step_tokens=24, max_iterations=8, max_live_sequences=64
)


def next_token(context):
    """Repeats itself with a period of five, but for a change now and then."""
    total = sum(int(token) * (at + 1) for at, token in enumerate(context))
    return int(context[-5]) if len(context) >= 5 and total % 7 else total % VOCAB


class EchoBackend(NullBackend):
    """Its KV is the tokens themselves, so a rejected draft that is read changes what follows."""

    poisoned_length = 0  # contexts of this length give NaN
    poisons_drafts = False  # with a NaN that reaches the whole row, as through a mask

    def forward(self, rows, feedback=None):
        self.passes.append([(row.sequence.id, row.sequence.computed, row.draft) for row in rows])
        token_ids = torch.tensor([token for row in rows for token in row.token_ids])
        slots = torch.tensor([slot for row in rows for slot in self._slots(row)[-row.count :]])
        if feedback:
            feedback.put_tokens(token_ids)
            feedback.mask_stopped_slots(slots, feedback.offsets, -1)
        self.blocks.view(-1)[slots[slots >= 0]] = token_ids[slots >= 0].byte()
        self._rows = [(self._slots(row), len(row.draft)) for row in rows]

    def sample(self, sequences):
        memory = self.blocks.view(-1).numpy()
        contexts = [
            memory[slots[: len(slots) - back]]
            for slots, drafts in self._rows
            for back in range(drafts, -1, -1)
        ]
        tokens = [NOT_FINITE if len(c) == self.poisoned_length else next_token(c) for c in contexts]
        if self.poisons_drafts and len(tokens) > len(sequences):
            tokens = [NOT_FINITE] * len(tokens)
        return Pending(self.device, torch.tensor(tokens))

    def _slots(self, row):
        table = row.sequence.block_ids
        return [
            table[at // SIZE] * SIZE + at % SIZE for at in range(row.sequence.computed + row.count)
        ]


def make_runner(overlap=False, draft_tokens=5, leased=()):
    spec = Spec(vocab_size=VOCAB, max_model_len=MAX_LEN, limits=LIMITS, overlap=overlap)
    spec.speculation.draft_tokens = draft_tokens
    backend = EchoBackend(spec, Placement(0, 1, 0, 1, 0))
    backend.blocks, backend.passes = torch.full((IDS * EACH, SIZE), 99, dtype=torch.uint8), []
    kv = pb.KvInfo(block_size=SIZE, device_blocks=IDS * EACH, layout={"block_bytes": SIZE})
    return Runner(backend, BlockMover(backend, kv), kv, leased), backend


def expected(new):
    tokens, stops = list(new.token_ids), new.sampling.stop_token_ids
    end = min(MAX_LEN, len(tokens) + (new.sampling.max_tokens or MAX_LEN))
    while len(tokens) < end and not (tokens[len(new.token_ids) :] and tokens[-1] in stops):
        tokens.append(next_token(tokens))
    return tokens[len(new.token_ids) :]


def random_steps(chance):
    """Sent blind, until every sequence must have ended."""
    added = [
        pb.NewSequence(
            id=id_,
            token_ids=chance.choices(range(VOCAB), k=chance.randint(1, 8)),
            block_ids=chance.sample(range(id_ * EACH, (id_ + 1) * EACH), EACH),
            sampling={
                "stop_token_ids": chance.sample(range(VOCAB), chance.randint(0, 1)),
                "max_tokens": chance.choice([0, chance.randint(1, 30)]),
            },
        )
        for id_ in range(IDS)
    ]
    counts = [len(new.token_ids) for new in added]
    steps = [pb.Step(new_sequences=added, sequence_ids=range(IDS), token_counts=counts)]
    for _ in range(20):
        steps.append(pb.Step(sequence_ids=chance.sample(range(IDS), chance.randint(1, IDS))))
    steps += [pb.Step(sequence_ids=range(IDS), iterations=8) for _ in range(8)]
    for step in steps:
        step.iterations = step.iterations or chance.choice([0, 1, 3])
        step.draft_counts.extend(chance.choice([0, 2, 9, 9]) for _ in step.sequence_ids)
    return added, steps


def serve(runner, steps, chance, eagerness=0):
    responses = []
    for step in steps:
        responses.append(runner.start(pb.RunRequest(step=step)))
        if chance.random() < eagerness:
            runner.launcher.wait()
    runner.drain()
    return [response.result for response in responses]


def outputs_of(steps, results):
    outputs = {id_: [] for id_ in range(IDS)}
    for step, result in zip(steps, results, strict=True):
        for id_, tokens in zip(step.sequence_ids, tokens_by_row(result), strict=True):
            outputs[id_] += tokens
    return outputs


def test_drafts_change_no_token_and_ranks_make_the_same_passes_whenever_they_read():
    drafted = accepted = 0
    for seed in range(10):
        chance = random.Random(seed)
        added, steps = random_steps(chance)
        passes = []
        for overlap, eagerness in (False, 0), (True, 0), (True, 0.5), (True, 1):
            runner, backend = make_runner(overlap)
            results = serve(runner, steps, chance, eagerness)
            outputs = outputs_of(steps, results)
            assert outputs == {new.id: expected(new) for new in added}, seed
            assert sorted(s.sequence_id for r in results for s in r.stopped) == [*range(IDS)]
            for new in added:
                kept = [*new.token_ids, *outputs[new.id]][:-1]
                assert runner.tables.written.leading_tokens(new.block_ids) == len(kept)
                assert backend.blocks[list(new.block_ids)].flatten()[: len(kept)].tolist() == kept
            total = sum(len(new.token_ids) + len(outputs[new.id]) - 1 for new in added)
            assert sum(result.computed_tokens for result in results) == total
            for step, result in zip(steps, results, strict=True):
                for most, count in zip(step.draft_counts, result.draft_counts, strict=False):
                    assert count <= min(most, 5) * (step.iterations or 1)
            passes.append(backend.passes)
            drafted += sum(sum(result.draft_counts) for result in results)
            accepted += sum(result.accepted_tokens for result in results)
        assert passes[1] == passes[2] == passes[3], seed
    assert drafted > accepted > 400


REPEATS = [1, 2, 3, 4, 5] * 5


def started(runner, blocks, tokens=REPEATS):
    new = pb.NewSequence(id=0, token_ids=tokens, block_ids=blocks)
    runner.run(pb.RunRequest(step={"new_sequences": [new]}))
    for count in 20, len(tokens) - 20:
        runner.run(pb.RunRequest(step={"sequence_ids": [0], "token_counts": [count]}))
    return new


def decode(runner, **fields):
    step = pb.Step(sequence_ids=[0], **{"draft_counts": [9]} | fields)
    return runner.run(pb.RunRequest(step=step))


@pytest.mark.parametrize(("draft_tokens", "draft_counts"), [(0, [9]), (5, []), (5, [0])])
def test_without_both_sides_opting_in_there_is_no_draft(draft_tokens, draft_counts):
    runner, _ = make_runner(draft_tokens=draft_tokens)
    started(runner, range(EACH))
    result = decode(runner, draft_counts=draft_counts, iterations=8).result
    assert (result.token_counts, result.draft_counts, result.accepted_tokens) == ([8], [], 0)


def test_draft_counts_of_another_length_fail_the_step():
    runner, _ = make_runner()
    started(runner, range(EACH))
    assert decode(runner, draft_counts=[1, 1]).error.field == "draft_counts"


@pytest.mark.parametrize(
    ("blocks", "leased", "iterations", "drafts"),
    [(16, (), 1, 5), (7, (), 1, 2), (7, (), 2, 1), (7, (), 3, 0), (16, {7}, 1, 2)],
)
def test_drafts_stay_in_the_blocks_that_the_row_may_write(blocks, leased, iterations, drafts):
    runner, backend = make_runner(leased=leased)
    started(runner, range(blocks))
    result = decode(runner, iterations=iterations).result
    assert not result.refused
    assert len(backend.passes[2][0][2]) == drafts
    assert (backend.blocks[7:] == 99).all() == (drafts < 5)


def test_drafts_keep_out_of_a_block_that_another_sequence_has():
    runner, backend = make_runner()
    started(runner, range(EACH))
    runner.run(
        pb.RunRequest(step={"new_sequences": [{"id": 1, "token_ids": [1], "block_ids": [7]}]})
    )
    assert decode(runner).result.draft_counts == [2]
    assert (backend.blocks[7] == 99).all()


def test_a_block_that_only_rejected_drafts_wrote_is_void():
    runner, backend = make_runner()
    runner.tables.written.device[7] = SIZE  # as of a prompt that a scheduler had cached there
    tokens = next(
        each
        for first in range(VOCAB)
        if expected(pb.NewSequence(token_ids=(each := [first, *REPEATS[1:]])))[:2] in BROKEN
    )
    started(runner, range(EACH), tokens)
    result = decode(runner).result
    assert (result.draft_counts, result.accepted_tokens) == ([5], 0)
    assert (backend.blocks[7] != 99).any()
    assert runner.tables.written.device[6:8].tolist() == [2, 0]


BROKEN = [[1, token] for token in range(VOCAB) if token != 2]


def test_the_tokens_before_a_nan_are_shown_as_they_are_without_drafts():
    shown = []
    for draft_tokens in 0, 5:
        runner, backend = make_runner(draft_tokens=draft_tokens)
        started(runner, range(EACH))
        backend.poisoned_length = len(REPEATS) + 4
        results = [decode(runner).result for _ in range(5)]
        assert [error.code for each in results for error in each.refused] == [pb.CODE_DATA_LOSS]
        assert any(each.accepted_tokens for each in results) == bool(draft_tokens)
        shown.append([token for each in results for token in each.token_ids])
    assert shown[0] == shown[1]
    assert len(shown[0]) == 3


@pytest.mark.parametrize("overlap", [False, True])
def test_a_nan_that_only_a_draft_has_fails_no_sequence(overlap):
    chance = random.Random(0)
    added, steps = random_steps(chance)
    runner, backend = make_runner(overlap)
    backend.poisons_drafts = True
    outputs = outputs_of(steps, serve(runner, steps, chance))
    assert outputs == {new.id: expected(new) for new in added}
    assert any(draft for rows in backend.passes for _, _, draft in rows)
