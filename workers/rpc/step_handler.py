"""A worker's `execute_model`: runs its DP group's request in its epoch, and makes the reply."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from stepring.v1.executor_pb2 import CODE_ABORTED, CODE_DATA_LOSS, Error, RunRequest, RunResponse
from stepring.v1.worker_pb2 import Call, Failure, Locks, Reply, Round
from workers.engine import non_finite
from workers.engine.kept_kv import as_kept
from workers.errors import Refusal
from workers.platform.failures import failure_kind
from workers.rpc.profiler import Profiler
from workers.rpc.rank import Rank

SKIPPED = RunResponse(error=Error(code=CODE_ABORTED, message="the request's epoch is over"))


class StepHandler:
    def __init__(self, rank: Rank, profiler: Profiler) -> None:
        self._rank = rank
        self._profiler = profiler

    def run(self, call: Call) -> Reply | Future[Reply]:
        # Without overlap the device is idle between two of these, so they take no context managers.
        rank, round_ = self._rank, call.run
        launcher = rank.runner.launcher
        answer: Callable[[], Reply] = Reply
        rank.kept.call_id = call_id = call.id
        ended_epoch = rank.control.enter(call_id)
        try:
            for request in round_.requests:
                if request.group == rank.group:
                    answer = self._run(request, skip=request.epoch <= ended_epoch)
            if rank.runner.dp_sync.is_needed:
                rank.runner.run_dummy_passes(round_.passes)
            if not launcher.overlaps:
                launcher.wait()  # for a dummy pass, or a cloud's moves
        except Exception as error:
            # After a failure on the host, the step before this one still gets its own answer.
            if failure_kind(error) not in (Failure.KIND_DEVICE, Failure.KIND_NETWORK):
                with suppress(Exception):
                    launcher.wait()
            rank.fail_step(error)
            raise
        rank.control.abortable = False
        return rank.replier.when_done(answer)

    def probe(self, call_id: int) -> str:
        """Gives why the numbers are not finite, or ""."""
        rank, runner = self._rank, self._rank.runner
        with rank.stepping(call_id):
            runner.dp_sync.announce(1)
            runner.launcher.launch([])
            runner.drain()
            cause = non_finite.probe(rank.backend, runner.dp_sync, rank.kv.block_size)
            runner.run_dummy_passes(0)
        return cause

    def reply_with(self, response: RunResponse) -> Reply:
        result = response.result
        if not self._rank.leads_group:
            return Reply(wait_ns=result.wait_ns, run_ns=result.run_ns)
        return Reply(
            run=response.SerializeToString(),
            stepped=response.HasField("result"),
            wait_ns=result.wait_ns,
            run_ns=result.run_ns,
            computed_tokens=result.computed_tokens,
            sampled_tokens=len(result.token_ids),
            drafted_tokens=sum(result.draft_counts),
            accepted_tokens=result.accepted_tokens,
            non_finite_sequences=sum(each.code == CODE_DATA_LOSS for each in result.refused),
        )

    def _run(self, request: Round.Request, skip: bool) -> Callable[[], Reply]:
        """Returns what makes the reply, once all that has been launched is done."""
        rank, body = self._rank, request.body
        drops = not (body or request.HasField("locks") or request.HasField("reclaim"))
        if request.epoch != rank.epoch or drops:
            with rank.kept.starting_with(request.reclaim):
                rank.runner.reset()  # first, as the new epoch's pulls may write any block
            rank.epoch = request.epoch
            rank.transfer.enter(0 if drops else request.epoch)
        if skip or drops:
            response = SKIPPED
        elif body:
            if request.HasField("pulls"):
                rank.runner.apply_pulls(request.pulls)
            parsed = RunRequest.FromString(body)
            if self._profiler.is_on:
                with self._profiler.step(parsed):
                    response = rank.runner.start(parsed)
            else:
                response = rank.runner.start(parsed)
        elif request.HasField("reclaim"):
            response = RunResponse(kept=as_kept(request.reclaim) if rank.leads_group else None)
        else:
            response = self._apply_locks(request.locks)
        return partial(self.reply_with, response)

    def _apply_locks(self, locks: Locks) -> RunResponse:
        runner = self._rank.runner
        try:
            runner.validator.check_written("tokens", locks.block_ids, locks.tokens)
        except Refusal as refusal:
            return RunResponse(error=refusal.error(request="export"))
        runner.tables.recheck(locks.block_ids)
        return self._rank.transfer.apply(locks)
