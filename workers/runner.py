"""Runs the step stream's requests on a backend, and keeps the sequences between them."""

from collections import Counter
from collections.abc import Generator, Iterable
from itertools import islice, product, repeat
from time import perf_counter_ns
from typing import TypeAlias, TypeVar

from stepring.v1 import executor_pb2 as pb
from workers.backends.base import Backend
from workers.lockstep import Lockstep
from workers.sequence import Row, Sampled, Sequence
from workers.swap import BlockMover
from workers.validation import Refusal, Rules, has_moves

Result = TypeVar("Result")
# Yields the rows of each forward pass, none for a dummy one, and is sent what the pass sampled.
Passes: TypeAlias = Generator[list[Row], Sampled, Result]
_Pass: TypeAlias = tuple[list[Row], Sampled]  # the rows that sampled, and what


class Runner:
    def __init__(self, backend: Backend, mover: BlockMover, kv: pb.KvInfo) -> None:
        self.lockstep = Lockstep(backend)
        self._backend = backend
        self._mover = mover
        self._block_size = kv.block_size
        self.rules = Rules(backend.spec, kv, backend.adapters)
        self._max_sequences = backend.spec.limits.max_live_sequences
        # Each sequence is kept in the row that decodes it, which every such pass uses again.
        self._running: dict[int, Row] = {}
        # Stopped or refused, and remembered until their cleanup so that queued rows are skipped.
        self._ended: set[int] = set()
        self._idle_since = perf_counter_ns()

    def run(self, request: pb.RunRequest) -> pb.RunResponse:
        passes = self.begin(request)
        try:
            rows = next(passes)
            while True:
                rows = passes.send(self._compute(rows))
        except StopIteration as end:
            response: pb.RunResponse = end.value
            return response

    def begin(self, request: pb.RunRequest) -> Passes[pb.RunResponse]:
        """Like `run`, for a caller that computes the passes itself."""
        started = perf_counter_ns()
        waited = started - self._idle_since
        response = pb.RunResponse()
        if request.HasField("cleanup"):
            self._forget(request.cleanup.sequence_ids)
        else:
            try:
                yield from self._step(request.step, response.result)
            except Refusal as refusal:
                self._end(new.id for new in request.step.new_sequences)
                self._end(self._running.keys() & request.step.sequence_ids)
                response.error.CopyFrom(refusal.error())
            else:
                response.result.wait_ns = waited
                response.result.run_ns = perf_counter_ns() - started
        self._idle_since = perf_counter_ns()
        return response

    def reset(self) -> None:
        self._forget([*self._running, *self._ended])

    def find(self, id_: int) -> Sequence | None:
        return row.sequence if (row := self._running.get(id_)) else None

    def _compute(self, rows: list[Row]) -> Sampled:
        if self.lockstep.is_needed:
            self.lockstep.announce(sum(row.count for row in rows) or 1)
        if rows:
            return self._backend.forward(rows)
        self._backend.forward_dummy()
        return Sampled([])

    def users(self, adapter: str) -> int:
        used = (row.sequence.adapter for row in self._running.values())
        return sum(each is self._backend.adapters.get(adapter) for each in used if each)

    def _step(self, step: pb.Step, result: pb.StepResult) -> Passes[None]:
        self.rules.check_step(step)
        for new in step.new_sequences:
            self._add(new, result)
        ids, iterations = step.sequence_ids[:], step.iterations or 1
        rows, tokens = self._make_rows(ids, step, result)
        self.rules.check_limit("token_counts", tokens, "max_step_tokens")

        if has_moves(step):
            self._mover.move(step)
        if step.dummy:
            yield []
        passes: list[_Pass] = []
        while rows:
            sampled = yield rows
            result.computed_tokens += tokens
            passes.append((self._advance(rows, sampled.token_ids, result), sampled))
            if len(passes) == iterations:
                break
            going_on = (self._running.get(row.sequence.id) for row in passes[-1][0])
            rows = [row for row in going_on if row]
            tokens = len(rows)
        _report(ids, passes, result)

    def _add(self, new: pb.NewSequence, result: pb.StepResult) -> None:
        try:
            if new.id in self._running or new.id in self._ended:
                raise Refusal("id", "is in use; send a Cleanup before using it again")
            count = len(self._running) + len(self._ended) + 1
            self.rules.check_limit("new_sequences", count, "max_live_sequences")
            self._running[new.id] = Row(self.rules.make_sequence(new), 1)
        except Refusal as refusal:
            result.refused.append(refusal.error(new.id))
            self._end([new.id])

    def _make_rows(
        self, ids: list[int], step: pb.Step, result: pb.StepResult
    ) -> tuple[list[Row], int]:
        """The rows that may run, and the number of their tokens."""
        refused = {error.sequence_id for error in result.refused}
        repeated = set()
        if len(set(ids)) < len(ids):
            repeated = {id_ for id_, times in Counter(ids).items() if times > 1}
        counts = step.token_counts[:] or repeat(1)
        block_counts = step.new_block_counts[:] or repeat(0)
        new_block_ids = iter(step.new_block_ids[:])
        iterations, block_size = step.iterations or 1, self._block_size
        is_plain = not (refused or repeated or self.rules.leased)
        running, rows, further_tokens = self._running, list[Row](), 0
        for id_, count, block_count in zip(ids, counts, block_counts, strict=False):
            row = running.get(id_)
            # Most rows decode within the blocks that they have, and so can break no rule.
            if row and count == 1 and not block_count and is_plain:
                sequence = row.sequence
                room = len(sequence.block_ids) * block_size - sequence.computed
                if room >= iterations and not sequence.adapter:
                    rows.append(row)
                    continue
            blocks = list(islice(new_block_ids, block_count))
            if id_ in refused:
                continue
            if id_ in self._ended:
                result.skipped_ids.append(id_)
                continue
            try:
                if row is None:
                    raise Refusal("sequence_ids", "unknown: never added, or cleaned up since")
                if id_ in repeated:
                    raise Refusal("sequence_ids", "has more than one row in this step")
                self.rules.check_row(row.sequence, count, blocks, iterations)
            except Refusal as refusal:
                result.refused.append(refusal.error(id_))
                refused.add(id_)
                if row:
                    self._end([id_])
            else:
                row.sequence.block_ids += blocks
                row.sequence.block_set.update(blocks)
                rows.append(Row(row.sequence, count))
                further_tokens += count - 1
        return rows, len(rows) + further_tokens

    def _advance(self, rows: list[Row], tokens: list[int], result: pb.StepResult) -> list[Row]:
        """Takes a pass into its sequences. Returns the rows that sampled."""
        if len(tokens) != len(rows):
            chunks = [row for row in rows if not row.samples]
            rows = [row for row in rows if row.samples]
            for row in chunks:
                row.sequence.computed += row.count
        for row, token in zip(rows, tokens, strict=True):
            sequence = row.sequence
            sequence.computed += row.count
            sequence.token_ids.append(token)
            if token in sequence.stop_ids:
                self._stop(sequence, pb.FINISH_REASON_STOP, result)
            elif len(sequence.token_ids) >= sequence.max_length:
                self._stop(sequence, pb.FINISH_REASON_LENGTH, result)
        return rows

    def _stop(
        self, sequence: Sequence, reason: pb.FinishReason.ValueType, result: pb.StepResult
    ) -> None:
        result.stopped.add(sequence_id=sequence.id, reason=reason)
        self._end([sequence.id])

    def _end(self, ids: Iterable[int]) -> None:
        for id_ in ids:
            self._forget([id_])
            if len(self._running) + len(self._ended) < self._max_sequences:
                self._ended.add(id_)

    def _forget(self, ids: Iterable[int]) -> None:
        released = []
        for id_ in ids:
            self._ended.discard(id_)
            if self._running.pop(id_, None):
                released.append(id_)
        if released:
            self._backend.release(released)


def _report(ids: list[int], passes: list[_Pass], result: pb.StepResult) -> None:
    """Passes give their tokens one after another, and a result has them row by row."""
    if len(passes) == 1 and len(passes[0][0]) == len(ids):
        counts, tokens = [1] * len(ids), passes[0][1].token_ids
    else:
        by_id: dict[int, list[int]] = {id_: [] for id_ in ids}
        for rows, sampled in passes:
            for row, token in zip(rows, sampled.token_ids, strict=True):
                by_id[row.sequence.id].append(token)
        counts = [len(by_id[id_]) for id_ in ids]
        tokens = [token for id_ in ids for token in by_id[id_]]
    result.token_counts.extend(counts)
    result.token_ids.extend(tokens)
    if logprobs := [sampled.logprobs for _, sampled in passes if sampled.logprobs]:
        for id_, entries in product(ids, logprobs):
            if id_ in entries:
                entries[id_].sequence_id = id_
                result.logprobs.append(entries[id_])
