"""Runs an edge's requests so that one computes here while others are at the cloud.

It never waits and reads no clock: only a new request or the cloud's answer moves it on. Both reach
all ranks in one order, so all take the same turns, and their collectives match.

Steps start in order, and the cloud answers in order. A step is held back only if:

  * it names a sequence of an unfinished step, whose next token is not known yet;
  * it moves blocks, which takes effect in all of the edge's layers at once;
  * it shares a block with an unfinished step and either writes it, since a write counts only when
    its pass is back.
"""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from stepring.v1 import executor_pb2 as pb
from stepring.v1.layerwise_pb2 import Pass
from workers.backends.torch.batch import Batch
from workers.backends.torch.split import SplitBackend, Stage
from workers.engine.runner import Passes, Runner
from workers.layerwise.stage_sync import StageSync
from workers.rpc.profiler import Profiler
from workers.sequence import Row, Sequence

MOVES = ("swap_out", "swap_in", "copy")


class _Blocks(NamedTuple):
    written: set[int]
    used: set[int]

    def clash(self, other: "_Blocks") -> bool:
        return not (self.written.isdisjoint(other.used) and other.written.isdisjoint(self.used))


@dataclass(eq=False)
class _Job:
    id: int
    request: pb.RunRequest
    passes: Passes
    sequences: set[int]
    moves: dict[str, pb.BlockPairs]  # those that the cloud has yet to be sent
    blocks: _Blocks | None = None  # once it might run beside another
    # While it is at the cloud: its pass, or the response of a step that only moves blocks.
    waiting: tuple[list[Row], Batch] | pb.RunResponse | None = None


class Pipeline:
    def __init__(
        self,
        runner: Runner,
        backend: SplitBackend,
        stage_sync: StageSync,
        profiler: Profiler,
        block_size: int,
    ) -> None:
        # For the caller to take away.
        self.outgoing: list[Pass] = []
        self.finished: dict[int, pb.RunResponse] = {}
        self._runner = runner
        self._backend = backend
        self._stage_sync = stage_sync
        self._profiler = profiler
        self._block_size = block_size
        # The scheduler's window bounds both.
        self._queued: deque[_Job] = deque()
        self._at_cloud: deque[_Job] = deque()
        self._is_stale = False

    def submit(self, id_: int, request: pb.RunRequest) -> None:
        step = request.step
        named = {*request.cleanup.sequence_ids, *step.sequence_ids}
        named.update(new.id for new in step.new_sequences)
        moves = {name: pairs for name in MOVES if (pairs := getattr(step, name)).sources}
        self._queued.append(_Job(id_, request, self._runner.begin(request), named, moves))
        self._start_ready()

    def resume(self, hidden: bytes) -> None:
        """Takes the cloud's answer to the oldest pass."""
        job = self._at_cloud.popleft()
        if isinstance(job.waiting, tuple):
            rows, batch = job.waiting
            self._stage_sync.wait_for(Stage.BACK, sum(row.count for row in rows))
            with self._profiler.step(job.request):
                self._backend.back(batch, hidden)
                self._advance(job, self._runner.launcher.sample(rows))
        elif job.waiting is not None:
            self.finished[job.id] = job.waiting
        self._start_ready()

    def end_epoch(self, skipped: pb.RunResponse) -> None:
        """Skips what has not started, and drops all sequences once the rest has finished."""
        self.finished.update((job.id, skipped) for job in self._queued)
        self._queued.clear()
        self._is_stale = True
        self._start_ready()

    def _start_ready(self) -> None:
        if self._is_stale:
            if self._at_cloud:
                return
            self._runner.reset()
            self._is_stale = False
        while self._queued and self._may_start(self._queued[0]):
            job = self._queued.popleft()
            with self._profiler.step(job.request):
                self._advance(job, None)

    def _may_start(self, job: _Job) -> bool:
        if not all(job.sequences.isdisjoint(other.sequences) for other in self._at_cloud):
            return False
        if job.request.HasField("cleanup"):
            return True
        if len(self._at_cloud) >= (1 if job.moves else self._backend.spec.limits.overlapping_steps):
            return False
        return not any(self._blocks_of(job).clash(self._blocks_of(each)) for each in self._at_cloud)

    def _blocks_of(self, job: _Job) -> _Blocks:
        if job.blocks:
            return job.blocks
        step = job.request.step
        tables = [(list(new.block_ids), new.computed_tokens) for new in step.new_sequences]
        known = filter(None, map(self._runner.find, step.sequence_ids))
        tables += [(sequence.block_ids, sequence.computed) for sequence in known]
        job.blocks = blocks = _Blocks(set(step.new_block_ids), set(step.new_block_ids))
        for table, computed in tables:
            blocks.used.update(table)
            blocks.written.update(table[computed // self._block_size :])
        return blocks

    def _advance(self, job: _Job, sampling: list[Sequence] | None) -> None:
        """Runs the job until it needs the cloud, or has finished."""
        try:
            rows = next(job.passes) if sampling is None else job.passes.send(sampling)
            while not rows:
                self._stage_sync.run_dummy()
                rows = job.passes.send([])
        except StopIteration as end:
            if job.moves and not end.value.HasField("error"):
                job.waiting = end.value
                self._send(job, Pass())
            else:
                self.finished[job.id] = end.value
            return
        self._stage_sync.wait_for(Stage.FRONT, sum(row.count for row in rows))
        batch, hidden = self._backend.front(rows)
        job.waiting = rows, batch
        self._send(job, self._describe(rows, hidden))

    def _describe(self, rows: list[Row], hidden: bytes) -> Pass:
        block_ids: list[int] = []
        for row in rows:
            last = (row.sequence.computed + row.count - 1) // self._block_size
            block_ids += row.sequence.block_ids[: last + 1]
        return Pass(
            computed=[row.sequence.computed for row in rows],
            lengths=[row.count for row in rows],
            block_ids=block_ids,
            hidden=hidden,
        )

    def _send(self, job: _Job, forward: Pass) -> None:
        while job.moves:
            name, pairs = job.moves.popitem()
            getattr(forward, name).CopyFrom(pairs)
        self.outgoing.append(forward)
        self._at_cloud.append(job)
