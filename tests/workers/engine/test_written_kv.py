"""KV is only read where it was written: the runner against a model that keeps every slot."""

import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import pytest
import torch

from executor.dispatch.lane import CallError
from executor.dispatch.pulled_blocks import PulledBlocks
from stepring.v1 import executor_pb2 as pb
from tests.daemon import prefill, tokens_by_row
from tests.stepring.scheduler.support import BLOCK_SIZE, VOCAB, make_info, make_runner, next_token

BLOCKS, HOST_BLOCKS, IDS, TABLE = 24, 3, 4, 3


@dataclass(eq=False)
class Kept:
    tokens: list
    table: list
    context: list  # what it must find in its slots
    limit: int = 0
    is_touched: bool = False  # another has written there, if only the same again

    def slots(self, start, end):
        return [(self.table[at // BLOCK_SIZE], at % BLOCK_SIZE) for at in range(start, end)]


@dataclass
class Model:
    """Makes requests, right or wrong, and judges the answers."""

    chance: random.Random
    seen: Counter
    device: dict = field(default_factory=dict)  # (block, slot) to token
    host: dict = field(default_factory=dict)
    live: dict = field(default_factory=dict)
    ended: set = field(default_factory=set)

    def read(self, kept):
        return [self.device.get(slot) for slot in kept.slots(0, len(kept.context))]

    def replace(self, memory, block, tokens):
        for slot in range(BLOCK_SIZE):
            memory[block, slot] = tokens[slot] if slot < len(tokens) else None
        for kept in self.live.values() if memory is self.device else ():
            for at, place in enumerate(kept.slots(0, len(kept.context))):
                if place[0] == block and memory[place] is not None:
                    kept.context[at] = memory[place]

    def make_step(self):
        chance, step = self.chance, pb.Step(iterations=self.chance.choice([1, 1, 1, 3]))
        for pairs, sources, targets in (
            (step.swap_out, self.device, self.host),
            (step.swap_in, self.host, self.device),
            (step.copy, self.device, self.device),
        ):
            source, target = (
                chance.randrange(HOST_BLOCKS if each is self.host else BLOCKS)
                for each in (sources, targets)
            )
            if chance.random() < 0.2 and source != target:
                pairs.MergeFrom(pb.BlockPairs(sources=[source], targets=[target]))
                moved = [sources.get((source, slot)) for slot in range(BLOCK_SIZE)]
                self.replace(targets, target, moved)
        for id_ in chance.sample(range(IDS), IDS):
            if id_ not in self.live and id_ not in self.ended and chance.random() < 0.6:
                step.new_sequences.append(new := self._make_sequence(id_))
                tokens, table = list(new.token_ids), list(new.block_ids)
                limit = len(tokens) + new.sampling.max_tokens
                self.live[id_] = Kept(tokens, table, tokens[: new.computed_tokens], limit)
            if (kept := self.live.get(id_)) and chance.random() < 0.8:
                pending = len(kept.tokens) - len(kept.context)
                step.sequence_ids.append(id_)
                step.token_counts.append(chance.choice([pending, chance.randint(1, pending)]))
                grows = len(kept.context) + pending + 2 > len(kept.table) * BLOCK_SIZE
                added = self._some_blocks(int(grows), kept.table)
                kept.table += added
                step.new_block_counts.append(len(added))
                step.new_block_ids.extend(added)
        return step

    def _some_blocks(self, count, own):
        taken = {block for kept in self.live.values() for block in kept.table}
        taken = set() if self.chance.random() < 0.2 else taken
        blocks = sorted(
            set(range(BLOCKS)) - set(own), key=lambda b: (b in taken, self.chance.random())
        )
        return blocks[:count]

    def _make_sequence(self, id_):
        chance, shared = self.chance, []
        if self.live and chance.random() < 0.4:
            shared = chance.choice(list(self.live.values())).table[: chance.randint(1, 2)]
        table = shared + self._some_blocks(TABLE - len(shared), shared)
        computed = chance.choice([0, 0, 1, 3, 4, 4, 6, 7, 8])
        there = self.read(Kept([], table, [0] * (computed + 1)))
        tokens = [chance.randrange(VOCAB) if each is None else each for each in there]
        tokens[computed:] = chance.choice([tokens[computed:], chance.choices(range(VOCAB), k=2)])
        sampling = {"stop_token_ids": chance.sample(range(VOCAB), 1), "max_tokens": 9}
        return pb.NewSequence(
            id=id_, token_ids=tokens, block_ids=table, computed_tokens=computed, sampling=sampling
        )

    def judge(self, step, result):
        refused = {error.sequence_id: error for error in result.refused}
        for new in step.new_sequences:
            is_gap = None in self.read(self.live[new.id])
            assert is_gap == (new.id in refused and refused[new.id].field == "computed_tokens")
            self.seen["claim refused" if is_gap else "claim taken"] += bool(new.computed_tokens)
        counts = dict(zip(step.sequence_ids, step.token_counts, strict=True))
        for id_, error in refused.items():
            kept = self.live[id_]
            if error.code == pb.CODE_INVALID_ARGUMENT:
                assert any(self._clash(step, counts, id_, other) for other in counts.keys() - {id_})
                self.seen["clash"] += 1
            elif error.field == "block_ids":
                assert kept.is_touched or None in self.read(kept)
                self.seen["overwritten"] += 1

        outputs = dict(zip(step.sequence_ids, tokens_by_row(result), strict=True))
        ran = [id_ for id_ in counts if id_ not in refused]
        written = [self._writes(step, self.live[id_], counts[id_])[0] for id_ in ran]
        assert sum(map(len, written)) == len(set().union(*written)), "two rows wrote one block"
        for id_ in ran:
            assert self.read(self.live[id_]) == self.live[id_].context
        for id_ in ran:
            self._run(self.live[id_], counts[id_], outputs[id_])
        for id_ in [*refused, *(each.sequence_id for each in result.stopped)]:
            del self.live[id_]
            self.ended.add(id_)

    def _writes(self, step, kept, count):
        """The blocks, and the slots that it writes or voids."""
        start, end = len(kept.context), len(kept.context) + count
        if end == len(kept.tokens):
            end = min(end + step.iterations - 1, kept.limit - 1)
        slots = kept.slots(start, -(-end // BLOCK_SIZE) * BLOCK_SIZE)
        return {block for block, _ in slots}, set(slots)

    def _clash(self, step, counts, id_, other):
        theirs = self.live[other]
        blocks, slots = self._writes(step, self.live[id_], counts[id_])
        their_blocks, _ = self._writes(step, theirs, counts[other])
        return blocks & their_blocks or slots.intersection(theirs.slots(0, len(theirs.context)))

    def _run(self, kept, count, output):
        for token in output or [None]:
            for _ in range(count):
                [(block, slot)] = kept.slots(at := len(kept.context), at + 1)
                voided = {(block, each) for each in range(slot, BLOCK_SIZE)}
                self.device |= dict.fromkeys(voided) | {(block, slot): kept.tokens[at]}
                for other in self.live.values():
                    other.is_touched |= not voided.isdisjoint(other.slots(0, len(other.context)))
                kept.context.append(kept.tokens[at])
            if token is not None:
                assert token == next_token(kept.context)
                kept.tokens.append(token)
                self.seen["token"] += 1
            count = 1


class Ranks:
    """One without overlap, and two with it, of which one reads each pass as early as it can."""

    def __init__(self):
        info = make_info(BLOCKS, HOST_BLOCKS)
        self.runners = [make_runner(info, overlap) for overlap in (False, True, True)]
        self.pulled, self._responses = PulledBlocks(), []

    def run(self, message):
        request = pb.RunRequest(**{type(message).__name__.lower(): message})
        if news := self.pulled.take_news():
            for runner in self.runners:
                runner.tables.apply_pulls(news)
        self._responses.append([runner.start(request) for runner in self.runners])
        self.runners[-1].launcher.wait()
        return self._responses[-1][0]

    def refusals(self, step):
        return {each.sequence_id: each.message for each in self.run(step).result.refused}

    def pull(self, block, tokens, fails=False):
        with suppress(CallError), self.pulled.writing([block], len(tokens), BLOCK_SIZE):
            for runner in self.runners:
                runner._backend.blocks[block, : len(tokens)] = torch.tensor(tokens)
            if fails:
                raise CallError(pb.CODE_DATA_LOSS, "half way")

    def end_epoch(self):
        """Also checks that they have agreed."""
        for runner in self.runners:
            runner.drain()
            assert runner.tables.written.snapshot() == self.runners[0].tables.written.snapshot()
        for responses in self._responses:
            for each in responses:
                each.result.wait_ns = each.result.run_ns = 0
            assert responses[0] == responses[1] == responses[2]
        for runner in self.runners:
            runner.reset()
        self.pulled, self._responses = PulledBlocks(), []


@pytest.fixture
def ranks():
    ranks = Ranks()
    yield ranks
    ranks.end_epoch()


def test_all_that_reads_its_own_kv_runs_and_nothing_else_does(ranks):
    seen = Counter()
    for seed in range(40):
        model = Model(chance := random.Random(seed), seen)
        for _ in range(25):
            if gone := [*model.ended, *(id_ for id_ in model.live if chance.random() < 0.05)]:
                ranks.run(pb.Cleanup(sequence_ids=gone))
                model.live = {id_: kept for id_, kept in model.live.items() if id_ not in gone}
                model.ended.clear()
            if chance.random() < 0.2:
                block, fails = chance.randrange(BLOCKS), chance.random() < 0.3
                tokens = chance.choices(range(VOCAB), k=chance.randint(1, BLOCK_SIZE))
                ranks.pull(block, tokens, fails)
                model.replace(model.device, block, [] if fails else tokens)
            step = model.make_step()
            model.judge(step, ranks.run(step).result)
        ranks.end_epoch()
    assert len(seen) == 5
    assert min(seen.values()) > 30, seen


def added(id_, tokens, table, computed=0, **sampling):
    return pb.NewSequence(
        id=id_, token_ids=tokens, block_ids=table, computed_tokens=computed, sampling=sampling
    )


PROMPT = [1, 2, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_of_two_rows_that_write_one_block_the_first_to_have_had_it_runs(ranks, order):
    ranks.run(prefill(added(1, [1, 2], [0])))
    result = ranks.run(pb.Step(new_sequences=[added(2, [9], [0])], sequence_ids=order)).result
    assert [each.message for each in result.refused] == [
        "sequence 2: block_ids: writes block 0, which sequence 1 uses in the same step"
    ]
    assert result.token_ids == [next_token([1, 2, next_token([1, 2])])]


def test_a_reused_block_holds_only_its_new_tokens(ranks):
    ranks.run(prefill(added(1, PROMPT, [0, 1])))
    ranks.run(prefill(added(2, PROMPT[:5], [2, 1])))
    assert ranks.refusals(prefill(added(3, PROMPT, [0, 1], 6))) == {
        3: "sequence 3: computed_tokens: claims the KV of 6 tokens, and only 5 have been written "
        "in this epoch: block 1 holds 1"
    }


@pytest.mark.parametrize("last_token", [8, 9])
@pytest.mark.parametrize("is_same_step", [False, True])
def test_only_the_same_prompt_may_compute_a_shared_token_again(ranks, last_token, is_same_step):
    ranks.run(prefill(added(1, PROMPT, [0, 1, 2])))
    again = added(2, [*PROMPT[:7], last_token], [0, 1, 3], computed=7)
    refused = ranks.refusals(
        pb.Step(new_sequences=[again], sequence_ids=[2, 1][: 1 + is_same_step])
    )
    refused |= ranks.refusals(pb.Step(sequence_ids=[1, 2]))
    assert list(refused) == ([] if last_token == 8 else [2] if is_same_step else [1])


def test_a_sequence_goes_on_once_its_blocks_are_swapped_back(ranks):
    [token] = ranks.run(prefill(added(1, [1, 2], [0]))).result.token_ids
    ranks.run(prefill(added(2, [7], [0]), swap_out={"sources": [0], "targets": [2]}))
    result = ranks.run(pb.Step(sequence_ids=[1], swap_in={"sources": [2], "targets": [0]})).result
    assert result.token_ids == [next_token([1, 2, token])]


def test_a_row_past_its_stop_neither_clashes_nor_counts(ranks):
    ranks.run(prefill(added(1, [1, 2], [0], stop_token_ids=[next_token([1, 2])])))
    assert not ranks.refusals(pb.Step(new_sequences=[added(2, [7], [0])], sequence_ids=[1, 2]))
    assert list(ranks.refusals(prefill(added(3, [7, 7, 7], [0], computed=2)))) == [3]


def test_the_moves_of_a_step_that_fails_do_not_count(ranks):
    ranks.run(prefill(added(1, [1, 2], [0])))
    long = [added(id_, [1] * 40, range(4, 14)) for id_ in (2, 3)]
    failed = ranks.run(prefill(*long, copy={"sources": [0], "targets": [1]}))
    assert failed.error.code == pb.CODE_RESOURCE_EXHAUSTED
    ranks.run(pb.Cleanup(sequence_ids=[2, 3]))
    assert ranks.run(prefill(*long, copy={"sources": [2], "targets": [0]})).HasField("error")
    claim = added(4, [1, 2], [1], computed=1)
    assert list(ranks.refusals(pb.Step(new_sequences=[claim], sequence_ids=[1, 4]))) == [4]


def test_blocks_that_a_pull_is_writing_are_no_one_elses(ranks):
    ranks.run(prefill(added(1, [1, 2], [0])))
    with ranks.pulled.writing([0, 1], 6, BLOCK_SIZE):
        step = prefill(added(2, [1, 2], [0], computed=1), added(3, [1], [1]))
        refused = ranks.refusals(step) | ranks.refusals(pb.Step(sequence_ids=[1]))
        assert sorted(refused) == [1, 2, 3]
        assert refused[3].endswith("a pull is writing block 1")
        assert ranks.run(pb.Step(copy={"sources": [5], "targets": [1]})).HasField("error")
        with pytest.raises(CallError, match="another pull is writing block 1"):
            ranks.pulled.writing([2, 1], 8, BLOCK_SIZE).__enter__()
    claims = [added(id_, PROMPT, [0, 1], computed=id_) for id_ in (6, 7)]
    assert list(ranks.refusals(pb.Step(new_sequences=claims))) == [7]


def test_a_decode_row_in_blocks_of_its_own_needs_no_full_check(ranks, monkeypatch):
    validator, checked = ranks.runners[0].validator, []
    monkeypatch.setattr(
        validator, "check_row", lambda row, *_: checked.append(row.sequence.computed)
    )
    ranks.run(prefill(added(1, PROMPT, range(6))))
    ranks.run(prefill(added(2, [*PROMPT, 1], [0, 1, 6], computed=8)))
    checked.clear()
    grow = pb.Step(sequence_ids=[1], new_block_counts=[1], new_block_ids=[9])
    for step in [pb.Step(sequence_ids=[1])] * 16 + [grow]:
        assert ranks.run(step).result.token_counts == [1]
    assert not checked


@pytest.mark.parametrize("blocks", [[], [0], [BLOCKS], [1], [2], [3, 3]])
def test_a_full_block_is_followed_only_by_one_that_is_free(ranks, blocks):
    ranks.run(prefill(added(2, [1], [1]), added(1, PROMPT[:4], [0])))
    step = pb.Step(sequence_ids=[1, 2], new_block_counts=[len(blocks), 0], new_block_ids=blocks)
    with ranks.pulled.writing([2] if blocks == [2] else [], 1, BLOCK_SIZE):
        assert list(ranks.refusals(step)) == [1]
