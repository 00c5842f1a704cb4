"""Runs the step stream's requests on a backend, and keeps the sequences between them.

With overlap, a stop token is seen only after the next pass has been launched, so that pass may have
a row too many: an overrun. It writes no KV, and its result shows it as skipped. A rank that is idle
sees the token sooner, but launches the overrun all the same, or the ranks' batches would differ.
DEAD_END ends a sequence in the same way. So does NOT_FINITE, and also after a chunk of its prompt.
"""

import math
from collections import Counter
from collections.abc import Collection, Generator, Iterable
from functools import partial
from itertools import islice, repeat
from time import perf_counter_ns
from typing import TypeAlias

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import PullNews
from workers.backends.base import Backend
from workers.engine import non_finite, state_rules
from workers.engine.block_tables import BlockTables
from workers.engine.dp_sync import DpSync
from workers.engine.launcher import Launcher
from workers.engine.speculator import Speculator
from workers.engine.step_result import StepResultBuilder
from workers.engine.swap import BlockMover
from workers.engine.validation import Refusal, StepValidator, has_moves
from workers.engine.written_kv import WrittenKv
from workers.sequence import DEAD_END, NOT_FINITE, PLACEHOLDER, Row, Sampled, Sequence

# Yields the rows of each forward pass, none for a dummy one, and is sent the sequences that sample.
Passes: TypeAlias = Generator[list[Row], list[Sequence], pb.RunResponse]


class Runner:
    launcher_type = Launcher

    def __init__(
        self,
        backend: Backend,
        mover: BlockMover,
        kv: pb.KvInfo,
        leased: Collection[int] = (),
        written: WrittenKv | None = None,
    ) -> None:
        """`leased` is a live view of the exported blocks, which no step may write."""
        self.dp_sync = DpSync(backend)
        self.launcher = self.launcher_type(backend)
        self._backend = backend
        self._mover = mover
        self._block_size, self._states = kv.block_size, kv.states
        self.tables = BlockTables(kv, written)
        self.validator = StepValidator(
            backend.spec, kv, backend.adapters, self.tables, leased, backend.grammars
        )
        self._speculator = Speculator(backend, kv, self.launcher, self.tables, leased)
        self._max_sequences = backend.spec.limits.max_live_sequences
        # Each sequence is kept in the row that decodes it, which every such pass uses again.
        self._running: dict[int, Row] = {}
        # Those of them that are known to have stopped or failed, until they may be ended.
        self._stopping: set[Sequence] = set()
        self._spoilt: list[int] = []  # the blocks that the failed ones among them wrote
        # Stopped or refused, and remembered until their cleanup so that queued rows are skipped.
        self._ended: set[int] = set()
        self._idle_since = perf_counter_ns()

    @property
    def running(self) -> int:
        return len(self._running)

    def start(self, request: pb.RunRequest) -> pb.RunResponse:
        """Launches all of its passes. The response is complete once the launcher has read them."""
        passes = self.begin(request)
        try:
            rows = next(passes)
            while True:
                if self.dp_sync.is_needed:
                    self.dp_sync.announce(sum(row.count for row in rows) or 1)
                self.tables.written.announce(rows)
                rows = passes.send(self.launcher.launch(rows))
        except StopIteration as end:
            response: pb.RunResponse = end.value
            return response

    def run(self, request: pb.RunRequest) -> pb.RunResponse:
        response = self.start(request)
        self.launcher.wait()
        return response

    def begin(self, request: pb.RunRequest) -> Passes:
        """Like `start`, for a caller that gives each pass to the launcher itself."""
        started, builder = perf_counter_ns(), StepResultBuilder()
        if request.HasField("cleanup"):
            self._forget(request.cleanup.sequence_ids)
        else:
            try:
                yield from self._step(request.step, builder)
            except Refusal as refusal:
                self._end(new.id for new in request.step.new_sequences)
                self._end(self._running.keys() & request.step.sequence_ids)
                builder.response.error.CopyFrom(refusal.error())
        self.launcher.then(lambda _: self._complete(builder, started))
        return builder.response

    def run_dummy_passes(self, passes: int) -> None:
        """Runs dummy passes for as long as another DP group has more, of at most `passes`."""
        for _ in self.dp_sync.remaining(passes):
            self.launcher.launch([])
            self._end_stopping()

    def drain(self) -> None:
        """Waits for the device, and applies the stops. All ranks must do so at the same point."""
        self.launcher.wait()
        self._end_stopping()

    def reset(self) -> None:
        self.drain()
        self._forget([*self._running, *self._ended])
        self.tables.clear()
        self._speculator.drafter.reset()

    def apply_pulls(self, news: PullNews) -> None:
        self.tables.apply_pulls(news)

    def find(self, id_: int) -> Sequence | None:
        return row.sequence if (row := self._running.get(id_)) else None

    def users(self, adapter: str) -> int:
        used = (row.sequence.adapter for row in self._running.values())
        return sum(each is self._backend.adapters.get(adapter) for each in used if each)

    def _step(
        self, step: pb.Step, builder: StepResultBuilder
    ) -> Generator[list[Row], list[Sequence], None]:
        self.validator.check_step(step)
        builder.response.result.SetInParent()
        undo_moves = self.tables.move(step) if has_moves(step) else None
        for new in step.new_sequences:
            self._add(new, builder.response.result)
        builder.ids, iterations = step.sequence_ids[:], step.iterations or 1
        rows, tokens = self._make_rows(step, builder)
        if tokens > self._backend.spec.limits.max_step_tokens:
            overruns = {row.sequence.id for row in rows if self._has_stopped(row.sequence)}
            tokens -= sum(row.count for row in rows if row.sequence.id in overruns)
            if undo_moves and tokens > self._backend.spec.limits.max_step_tokens:
                undo_moves()
            self.validator.check_limit("token_counts", tokens, "max_step_tokens")
            builder.skipped |= overruns
            rows = [row for row in rows if row.sequence.id not in overruns]
        if self.tables.contested and self.tables.clashes(rows, iterations):
            rows = self._refuse_clashes(rows, iterations, builder.response.result)
            tokens = sum(row.count for row in rows)

        if undo_moves:
            self._mover.move(step)
            if not (rows or step.dummy):
                self.launcher.mark()
        if step.dummy:
            yield []
            self._end_stopping()
        for iteration in range(iterations if rows else 0):
            drafted = self._speculator.add_drafts(rows, step, iteration, self._stopping)
            verified = None
            sampling = yield drafted or rows
            if drafted and not (verified := self._speculator.verify(drafted, builder)):
                sampling = yield rows
            late = [row for row in rows if row.sequence in self._stopping] if self._stopping else []
            overran = {row.sequence for row in late}
            if not iteration:
                builder.scores = self.launcher.scores
                builder.skipped.update(sequence.id for sequence in overran)
            builder.response.result.computed_tokens += tokens - sum(row.count for row in late)
            self._end_stopping()
            if verified:
                rows, sampled = verified
                self._advance(rows, sampling, overran)
                self._append_tokens(rows, sampling, overran, builder, sampled)
            else:
                self._advance(rows, sampling, overran)
                self.launcher.then(partial(self._append_tokens, rows, sampling, overran, builder))
            if verified or not self.launcher.overlaps:
                self._end_stopping()
            if iteration + 1 == iterations:
                break
            self._before_next_iteration()
            rows = [row for sequence in sampling if (row := self._running.get(sequence.id))]
            if not (tokens := len(rows)):
                break

    def _before_next_iteration(self) -> None:
        """Nothing here, where a pass can take its tokens on the device."""

    def _add(self, new: pb.NewSequence, result: pb.StepResult) -> None:
        try:
            if new.id in self._running or new.id in self._ended:
                raise Refusal("id", "is in use; send a Cleanup before using it again")
            count = len(self._running) + len(self._ended) + 1
            self.validator.check_limit("new_sequences", count, "max_live_sequences")
            if self._states:
                state_rules.check_new(new, count, self._states)
            row = Row(self.validator.make_sequence(new), 1)
            if new.images:
                row.sequence.images = self._backend.place_images(new)
            self._running[new.id] = row
            self.tables.extend(row.sequence, new.block_ids)
        except Refusal as refusal:
            result.refused.append(refusal.error(new.id))
            self._end([new.id])

    def _make_rows(self, step: pb.Step, builder: StepResultBuilder) -> tuple[list[Row], int]:
        """The rows that may run, and the number of their tokens."""
        ids, result = builder.ids, builder.response.result
        refused = {error.sequence_id for error in result.refused}
        repeated = set()
        if len(set(ids)) < len(ids):
            repeated = {id_ for id_, times in Counter(ids).items() if times > 1}
        counts = step.token_counts[:] or repeat(1)
        block_counts = step.new_block_counts[:] or repeat(0)
        new_block_ids = iter(step.new_block_ids[:])
        iterations = step.iterations or 1
        ahead = math.inf if refused or repeated else iterations
        may_open = ahead <= self._block_size and not (self.validator.leased or self.tables.pulling)
        known, rows, further_tokens = map(self._running.get, ids), list[Row](), 0
        for id_, row, count, block_count in zip(ids, known, counts, block_counts, strict=False):
            # Most rows decode into the block that they last wrote, and so can break no rule.
            if row and count == 1 and not block_count:
                sequence = row.sequence
                if sequence.computed + ahead <= sequence.unchecked_until and not sequence.adapter:
                    rows.append(row)
                    continue
            blocks = list(islice(new_block_ids, block_count))
            if row and count == 1 and may_open:
                sequence = row.sequence
                is_full = 0 < sequence.computed == sequence.unchecked_until
                if is_full and not sequence.adapter and self.tables.open_next(sequence, blocks):
                    rows.append(row)
                    continue
            if id_ in refused:
                continue
            if id_ in self._ended:
                builder.skipped.add(id_)
                continue
            try:
                if row is None:
                    raise Refusal("sequence_ids", "unknown: never added, or cleaned up since")
                if id_ in repeated:
                    raise Refusal("sequence_ids", "has more than one row in this step")
                row = row if count == 1 else Row(row.sequence, count)
                self.validator.check_row(row, blocks, iterations)
            except Refusal as refusal:
                if row and self._has_stopped(row.sequence):
                    builder.skipped.add(id_)
                else:
                    result.refused.append(refusal.error(id_))
                    refused.add(id_)
                if row:
                    self._end([id_])
            else:
                self.tables.extend(row.sequence, blocks)
                rows.append(row)
                further_tokens += count - 1
        return rows, len(rows) + further_tokens

    def _refuse_clashes(self, rows: list[Row], iterations: int, result: pb.StepResult) -> list[Row]:
        """Returns the rest. An overrun clashes with none, since it writes and gives nothing."""
        live = [row for row in rows if not self._has_stopped(row.sequence)]
        clashes = self.tables.clashes(live, iterations)
        for sequence, (block_id, other) in clashes.items():
            why = f"writes block {block_id}, which sequence {other.id} uses in the same step"
            result.refused.append(Refusal("block_ids", why).error(sequence.id))
            self._end([sequence.id])
        return [row for row in rows if row.sequence not in clashes]

    def _has_stopped(self, sequence: Sequence) -> bool:
        """Waits to know, so it is only for a step that would otherwise be refused."""
        self.launcher.wait()
        return sequence in self._stopping

    def _advance(self, rows: list[Row], sampling: list[Sequence], overran: set[Sequence]) -> None:
        """Takes a pass into its sequences, all but the tokens that it has yet to give."""
        self.tables.advance(rows, overran)
        for sequence in sampling:
            sequence.token_ids.append(PLACEHOLDER)
            if len(sequence.token_ids) >= sequence.max_length and sequence not in overran:
                self._end([sequence.id])

    def _append_tokens(
        self,
        rows: list[Row],
        sequences: list[Sequence],
        overran: set[Sequence],
        builder: StepResultBuilder,
        sampled: Sampled,
    ) -> None:
        """`sequences` are those of the rows that sample."""
        if overran or len(sequences) < len(rows) or min(sampled.token_ids, default=0) < 0:
            dropped = {row.sequence for row in rows}.difference(sequences) | overran
            for row, token in zip(rows, sampled.token_ids, strict=True):
                is_dead_end = token == DEAD_END and row.sequence not in dropped
                if is_dead_end or (token == NOT_FINITE and row.sequence not in overran):
                    self._fail(row, token, builder)
                    dropped.add(row.sequence)
            sampled = sampled.without([row.sequence for row in rows], dropped)
            sequences = [sequence for sequence in sequences if sequence not in dropped]
        stopped = builder.response.result.stopped
        for sequence, token in zip(sequences, sampled.token_ids, strict=True):
            sequence.token_ids[-1] = token
            if token in sequence.stop_ids:
                stopped.add(sequence_id=sequence.id, reason=pb.FINISH_REASON_STOP)
                self._note_stop(sequence)
            elif len(sequence.token_ids) >= sequence.max_length:
                stopped.add(sequence_id=sequence.id, reason=pb.FINISH_REASON_LENGTH)
        builder.passes.append((sequences, sampled))

    def _note_stop(self, sequence: Sequence) -> None:
        self._stopping.add(sequence)

    def _fail(self, row: Row, mark: int, builder: StepResultBuilder) -> None:
        sequence, size, result = row.sequence, self._block_size, builder.response.result
        if mark == DEAD_END:
            assert sequence.constraints
            result.refused.append(sequence.constraints.dead_end.error(sequence.id))
        else:
            first, last = (sequence.computed - row.count) // size, (sequence.computed - 1) // size
            self._spoilt += sequence.block_ids[first : last + 1]
            dtype = self._backend.spec.dtype
            result.refused.append(non_finite.refusal(sequence, dtype, sequence.computed))
        builder.failed.add(sequence.id)
        self._stopping.add(sequence)
        if sequence.token_ids[-1] == PLACEHOLDER:
            sequence.token_ids[-1] = 0  # for an overrun, as on the device

    def _complete(self, builder: StepResultBuilder, started: int) -> None:
        """A step that was launched early is timed from when the one before it ended."""
        is_step = builder.response.HasField("result")
        if is_step:
            builder.complete()
        idle_since, self._idle_since = self._idle_since, perf_counter_ns()
        if is_step:
            builder.response.result.wait_ns = max(0, started - idle_since)
            builder.response.result.run_ns = self._idle_since - max(started, idle_since)

    def _end_stopping(self) -> None:
        if self._stopping:
            # One that was cleaned up meanwhile may have left its id to another.
            self._end(sorted(each.id for each in self._stopping if self.find(each.id) is each))
            self.tables.void(self._spoilt)
            self._stopping, self._spoilt = set(), []

    def _end(self, ids: Iterable[int]) -> None:
        for id_ in ids:
            self._forget([id_])
            if len(self._running) + len(self._ended) < self._max_sequences:
                self._ended.add(id_)

    def _forget(self, ids: Iterable[int]) -> None:
        released = []
        for id_ in ids:
            self._ended.discard(id_)
            if row := self._running.pop(id_, None):
                self.tables.remove(row.sequence)
                released.append(id_)
        if released:
            self._backend.release(released)
            self._speculator.drafter.release(released)
