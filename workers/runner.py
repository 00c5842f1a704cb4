"""Runs the step stream's requests on a backend, and keeps the sequences between them."""

from collections import Counter
from collections.abc import Generator, Iterable
from itertools import islice, repeat
from time import perf_counter_ns
from typing import TypeAlias, TypeVar

from stepring.v1 import executor_pb2 as pb
from workers.backends.base import Backend
from workers.lockstep import Lockstep
from workers.sequence import Row, Sampled, Sequence
from workers.swap import BlockMover
from workers.validation import Refusal, Rules

Result = TypeVar("Result")
# Yields the rows of each forward pass, none for a dummy one, and is sent what the pass sampled.
Passes: TypeAlias = Generator[list[Row], Sampled, Result]


class Runner:
    def __init__(self, backend: Backend, mover: BlockMover, kv: pb.KvInfo) -> None:
        self.lockstep = Lockstep(backend)
        self._backend = backend
        self._mover = mover
        self.rules = Rules(backend.spec, kv, backend.adapters)
        self._max_sequences = backend.spec.limits.max_live_sequences
        self._running: dict[int, Sequence] = {}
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
        return self._running.get(id_)

    def _compute(self, rows: list[Row]) -> Sampled:
        self.lockstep.announce(sum(row.count for row in rows) or 1)
        if rows:
            return self._backend.forward(rows)
        self._backend.forward_dummy()
        return Sampled([])

    def users(self, adapter: str) -> int:
        used = (sequence.adapter for sequence in self._running.values())
        return sum(each is self._backend.adapters.get(adapter) for each in used if each)

    def _step(self, step: pb.Step, result: pb.StepResult) -> Passes[None]:
        self.rules.check_step(step)
        for new in step.new_sequences:
            self._add(new, result)
        rows = self._make_rows(step, result)
        self.rules.check_limit("token_counts", sum(row.count for row in rows), "max_step_tokens")

        self._mover.move(step)
        if step.dummy:
            yield []
        known = {row.sequence.id: (row.sequence, len(row.sequence.token_ids)) for row in rows}
        logprobs: dict[int, list[pb.Logprobs]] = {}
        for _ in range(step.iterations or 1):
            if not rows:
                break
            rows = yield from self._forward(rows, result, logprobs)

        sampled = {id_: sequence.token_ids[old:] for id_, (sequence, old) in known.items()}
        by_row = [sampled.get(id_, ()) for id_ in step.sequence_ids]
        result.token_counts.extend(map(len, by_row))
        result.token_ids.extend([token for tokens in by_row for token in tokens])
        if logprobs:
            result.logprobs.extend(entry for id_ in known for entry in logprobs.get(id_, ()))

    def _add(self, new: pb.NewSequence, result: pb.StepResult) -> None:
        try:
            if new.id in self._running or new.id in self._ended:
                raise Refusal("id", "is in use; send a Cleanup before using it again")
            count = len(self._running) + len(self._ended) + 1
            self.rules.check_limit("new_sequences", count, "max_live_sequences")
            self._running[new.id] = self.rules.make_sequence(new)
        except Refusal as refusal:
            result.refused.append(refusal.error(new.id))
            self._end([new.id])

    def _make_rows(self, step: pb.Step, result: pb.StepResult) -> list[Row]:
        ids = list(step.sequence_ids)
        refused = {error.sequence_id for error in result.refused}
        repeated = {id_ for id_, times in Counter(ids).items() if times > 1}
        new_block_ids = iter(step.new_block_ids)
        iterations = step.iterations
        rows = []
        for id_, count, block_count in zip(
            ids, step.token_counts or repeat(1), step.new_block_counts or repeat(0), strict=False
        ):
            blocks = list(islice(new_block_ids, block_count)) if block_count else []
            if id_ in refused:
                continue
            if id_ in self._ended:
                result.skipped_ids.append(id_)
                continue
            sequence = self._running.get(id_)
            try:
                if sequence is None:
                    raise Refusal("sequence_ids", "unknown: never added, or cleaned up since")
                if id_ in repeated:
                    raise Refusal("sequence_ids", "has more than one row in this step")
                self.rules.check_row(sequence, count, blocks, iterations)
            except Refusal as refusal:
                result.refused.append(refusal.error(id_))
                refused.add(id_)
                if sequence is not None:
                    self._end([id_])
            else:
                sequence.block_ids += blocks
                rows.append(Row(sequence, count))
        return rows

    def _forward(
        self, rows: list[Row], result: pb.StepResult, logprobs: dict[int, list[pb.Logprobs]]
    ) -> Passes[list[Row]]:
        """Runs one pass, and returns the rows of the next."""
        sampled = yield rows
        computed = 0
        sampling = [row.sequence for row in rows if row.samples]
        for row in rows:
            row.sequence.computed += row.count
            computed += row.count
        result.computed_tokens += computed
        for id_, entry in sampled.logprobs.items():
            entry.sequence_id = id_
            logprobs.setdefault(id_, []).append(entry)

        next_rows = []
        for sequence, token in zip(sampling, sampled.token_ids, strict=True):
            sequence.token_ids.append(token)
            if token in sequence.stop_ids:
                reason = pb.FINISH_REASON_STOP
            elif len(sequence.token_ids) >= sequence.max_length:
                reason = pb.FINISH_REASON_LENGTH
            else:
                next_rows.append(Row(sequence, 1))
                continue
            result.stopped.add(sequence_id=sequence.id, reason=reason)
            self._end([sequence.id])
        return next_rows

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
