"""Runs steps on one stage of a pipeline, ahead of the passes that are still in the later ones.

When a pass's tokens reach a rank differs by rank, so that only fills in its result. Its stops and
failures take effect when it is *settled*, which the requests alone decide: before a step that needs
one of its tokens or names a block that it wrote, or once `pp` more have been launched.

So no row runs past a stop token. But a prompt's chunks follow each other through the stages, and
those behind one that is not finite have run by then. They count as skipped, and their KV as void.
"""

from collections import deque
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass, field
from itertools import chain

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import PullNews
from workers.backends.base import Backend
from workers.engine import non_finite
from workers.engine.runner import Runner
from workers.engine.stages.launcher import StageLauncher
from workers.engine.step_result import StepResultBuilder
from workers.engine.swap import BlockMover
from workers.engine.written_kv import WrittenKv
from workers.sampling.pending import Pending
from workers.sequence import DEAD_END, Row, Sampled, Sequence


@dataclass(slots=True)
class _Pass:
    pending: Pending
    starts: dict[Sequence, int]  # of its rows
    sampling_ids: set[int]
    written_blocks: set[int]
    # These are filled in as it is read.
    stopped: list[Sequence] = field(default_factory=list)
    not_finite: list[Sequence] = field(default_factory=list)


class StageRunner(Runner):
    launcher_type = StageLauncher

    def __init__(
        self,
        backend: Backend,
        mover: BlockMover,
        kv: pb.KvInfo,
        leased: Collection[int] = (),
        written: WrittenKv | None = None,
    ) -> None:
        super().__init__(backend, mover, kv, leased, written)
        self._unsettled: deque[_Pass] = deque()
        self._unread: deque[_Pass] = deque()  # the latest of those

    def drain(self) -> None:
        self.launcher.wait()
        self._settle(len(self._unsettled))

    def apply_pulls(self, news: PullNews) -> None:
        self._settle(self._needed_for((), [*news.begun, *news.ended]))
        super().apply_pulls(news)

    def _step(
        self, step: pb.Step, builder: StepResultBuilder
    ) -> Generator[list[Row], list[Sequence], None]:
        # A contested block can be written by a sequence that the step does not name.
        surplus = len(self._unsettled) - (0 if self.tables.contested else self._backend.spec.pp)
        self._settle(max(surplus, self._needed_for(step.sequence_ids[:], _blocks_of(step))))
        yield from super()._step(step, builder)

    def _before_next_iteration(self) -> None:
        self._settle(len(self._unsettled))

    def _needed_for(self, sequence_ids: Collection[int], block_ids: Collection[int]) -> int:
        """How many passes must be settled, before anything touches these."""
        for count in range(len(self._unsettled), 0, -1):
            each = self._unsettled[count - 1]
            if not (
                each.sampling_ids.isdisjoint(sequence_ids)
                and each.written_blocks.isdisjoint(block_ids)
            ):
                return count
        return 0

    def _settle(self, count: int) -> None:
        for _ in range(count):
            oldest = self._unsettled.popleft()
            self.launcher.read(oldest.pending)
            self.launcher.check()
            self._stopping.update(oldest.stopped)
            for sequence in oldest.not_finite:
                self._spoilt += self._blocks(sequence, oldest.starts[sequence], sequence.computed)
        self._end_stopping()

    def _blocks(self, sequence: Sequence, start: int, end: int) -> list[int]:
        return sequence.block_ids[start // self._block_size : (end - 1) // self._block_size + 1]

    def _has_stopped(self, sequence: Sequence) -> bool:
        """One that has, as far as any rank may know, was ended before the step began."""
        return False

    def _advance(self, rows: list[Row], sampling: list[Sequence], overran: set[Sequence]) -> None:
        assert self.launcher.unread
        starts, written = {}, set()
        for row in rows:
            start = starts[row.sequence] = row.sequence.computed
            written.update(self._blocks(row.sequence, start, start + row.count))
        launched = _Pass(self.launcher.unread, starts, {each.id for each in sampling}, written)
        self._unsettled.append(launched)
        self._unread.append(launched)
        super()._advance(rows, sampling, overran)

    # These run as a pass is read, on any thread.

    def _append_tokens(
        self,
        rows: list[Row],
        sequences: list[Sequence],
        overran: set[Sequence],
        builder: StepResultBuilder,
        sampled: Sampled,
    ) -> None:
        late = {row.sequence for row in rows if row.sequence.has_failed}
        for row in rows if late else ():
            if row.sequence in late:
                builder.skipped.add(row.sequence.id)
                builder.response.result.computed_tokens -= row.count
        super()._append_tokens(rows, sequences, late, builder, sampled)
        self._unread.popleft()

    def _note_stop(self, sequence: Sequence) -> None:
        self._unread[0].stopped.append(sequence)

    def _fail(self, row: Row, mark: int, builder: StepResultBuilder) -> None:
        sequence, reading = row.sequence, self._unread[0]
        if mark == DEAD_END:
            assert sequence.constraints
            error = sequence.constraints.dead_end.error(sequence.id)
        else:
            tokens = reading.starts[sequence] + row.count
            error = non_finite.refusal(sequence, self._backend.spec.dtype, tokens)
            reading.not_finite.append(sequence)
        builder.response.result.refused.append(error)
        builder.failed.add(sequence.id)
        sequence.has_failed = True
        self._note_stop(sequence)


def _blocks_of(step: pb.Step) -> list[int]:
    """Those of the device that it names."""
    tables: list[Iterable[int]] = [new.block_ids for new in step.new_sequences]
    moved = step.swap_out.sources, step.swap_in.targets, step.copy.sources, step.copy.targets
    return list(chain(step.new_block_ids, *tables, *moved))
