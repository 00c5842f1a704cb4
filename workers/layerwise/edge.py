"""An edge's worker. Each call is answered at once, with what it has moved on."""

from collections.abc import Callable
from functools import partial
from typing import cast

from stepring.v1.executor_pb2 import RunRequest
from stepring.v1.worker_pb2 import Call, Progress, Reply, Resume
from workers.backends.torch.split import SplitBackend
from workers.layerwise.pipeline import Pipeline
from workers.layerwise.stage_sync import StageSync
from workers.rpc.handlers import Handlers
from workers.rpc.step_handler import SKIPPED


class EdgeHandlers(Handlers):
    # From `allocate` on.
    _stage_sync: StageSync
    _pipeline: Pipeline

    def allocate(self, call: Call) -> Reply:
        reply = super().allocate(call)
        backend = cast(SplitBackend, self.rank.backend)
        self._stage_sync = StageSync(backend)
        block_size = reply.capacity.block_size
        self._pipeline = Pipeline(
            self.rank.runner, backend, self._stage_sync, self._profiler, block_size
        )
        return reply

    def submit(self, call: Call) -> Reply:
        return self._progress(call, partial(self._submit, Call.FromString(call.submit)))

    def resume(self, call: Call) -> Reply:
        return self._progress(call, partial(self._resume, call.resume))

    def _submit(self, run: Call, ended_epoch: int) -> None:
        pipeline = self._pipeline
        own = next((each for each in run.run.requests if each.group == self.rank.group), None)
        if own and (own.epoch != self.rank.epoch or not own.body):
            self.rank.epoch = own.epoch
            pipeline.end_epoch(SKIPPED)
        if own and own.body and own.epoch > ended_epoch:
            pipeline.submit(run.id, RunRequest.FromString(own.body))
        else:
            pipeline.finished[run.id] = SKIPPED

    def _resume(self, answer: Resume, _ended_epoch: int) -> None:
        if answer.group == self.rank.group:
            self._pipeline.resume(answer.hidden)

    def _progress(self, call: Call, work: Callable[[int], None]) -> Reply:
        with self.rank.stepping(call.id) as ended_epoch:
            work(ended_epoch)
            self._stage_sync.finish()

        pipeline, progress = self._pipeline, Progress()
        if self.rank.leads_group:
            progress.passes.extend(pipeline.outgoing)
            for id_, response in pipeline.finished.items():
                progress.finished.add(id=id_).MergeFrom(self._steps.reply_with(response))
        pipeline.outgoing.clear()
        pipeline.finished.clear()
        return Reply(progress=progress)
