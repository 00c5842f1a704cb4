"""One handler for each field of `Call.body` that a worker reads, under that field's name."""

import gc
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from stepring.v1.executor_pb2 import (
    CODE_ABORTED,
    CODE_DATA_LOSS,
    Error,
    KvInfo,
    RunRequest,
    RunResponse,
)
from stepring.v1.worker_pb2 import Call, Failure, Locks, RankHealth, Reply, Round, Spec
from workers.backends import registry
from workers.distributed.rendezvous import Rendezvous
from workers.engine import non_finite
from workers.engine.lora_manager import LoraManager
from workers.engine.runner import Runner
from workers.engine.swap import BlockMover
from workers.engine.validation import Refusal
from workers.errors import HaltedError
from workers.placement import Placement
from workers.platform import affinity, device
from workers.platform.failures import failure_kind
from workers.rpc.profiler import Profiler
from workers.rpc.replier import Replier
from workers.rpc.step_control import StepControl
from workers.transfer.agent import TransferAgent

SKIPPED = RunResponse(error=Error(code=CODE_ABORTED, message="the request's epoch is over"))


class Handlers:
    # From `allocate` on.
    _runner: Runner
    _replier: Replier

    def __init__(self, spec: Spec, placement: Placement) -> None:
        self._spec = spec
        self._placement = placement
        self._group, self._rank_in_group = divmod(placement.rank, spec.tp * spec.cp)
        self._backend = registry.for_spec(spec)(spec, placement)
        self._rendezvous = Rendezvous(spec, placement.rank)
        self._control = StepControl()
        self._profiler = Profiler(spec.profile_dir, spec.device)
        self._lora = LoraManager(self._backend)
        self._transfer = TransferAgent(self._backend)
        self._capacity: KvInfo | None = None  # once the weights are loaded
        self._mover: BlockMover | None = None
        self._epoch = 0
        self._joined = False  # from `allocate` until its collectives are closed
        self._load_failed = False
        self._device_stopped = False

    def drain(self) -> None:
        """Comes before every call on the step lane but `run`, so that none meets a running pass."""
        if self._joined and not self._control.broken:
            try:
                self._runner.drain()
            except Exception as error:
                self._fail_step(error)  # which the calls that await a reply report

    # The step lane

    def host_store(self, call: Call) -> Reply:
        if self._placement.rank:
            return Reply()
        return Reply(rendezvous=self._rendezvous.host(call.host_store))

    def load(self, call: Call) -> Reply:
        self._joined = False
        self._spec.rendezvous = self._rendezvous.init_method(call.load)
        if self._capacity:
            self._backend.rejoin()
            return Reply(capacity=self._capacity)
        self._load_failed = True  # unless it gets through
        affinity.bind(self._spec, self._placement)
        self._capacity = kv = self._backend.load()
        kv.host_blocks = self._spec.swap_bytes // kv.layout.block_bytes
        self._load_failed = False
        return Reply(capacity=kv)

    def allocate(self, call: Call) -> Reply:
        try:
            kv = self._backend.allocate(call.allocate.device_blocks)
        except Exception as error:
            self._fail_step(error)
            raise
        kv.host_blocks = call.allocate.host_blocks
        if not (self._mover and self._mover.host_blocks == kv.host_blocks):
            self._mover = BlockMover(self._backend, kv)
        self._runner = Runner(self._backend, self._mover, kv, self._transfer.exports.leased)
        self._replier = Replier(
            self._runner.launcher, self._control, self._spec.device, self._placement.device_id
        )
        self._transfer.kv = kv
        self._joined, self._control.broken = True, False
        return Reply(capacity=kv, health=self._health())

    def run(self, call: Call) -> Reply | Future[Reply]:
        # Without overlap the device is idle between two of these, so they take no context managers.
        round_, launcher = call.run, self._runner.launcher
        answer: Callable[[], Reply] = Reply
        ended_epoch = self._control.enter(call.id)
        try:
            for request in round_.requests:
                if request.group == self._group:
                    answer = self._run(request, skip=request.epoch <= ended_epoch)
            if self._runner.dp_sync.is_needed:
                self._runner.run_dummy_passes(round_.passes)
            if not launcher.overlaps:
                launcher.wait()  # for a dummy pass, or a cloud's moves
        except Exception as error:
            # After a failure on the host, the step before this one still gets its own answer.
            if failure_kind(error) not in (Failure.KIND_DEVICE, Failure.KIND_NETWORK):
                with suppress(Exception):
                    launcher.wait()
            self._fail_step(error)
            raise
        self._control.abortable = False
        return self._replier.when_done(answer)

    def probe(self, call: Call) -> Reply:
        self._control.enter(call.id)
        try:
            self._runner.dp_sync.announce(1)
            self._runner.launcher.launch([])
            self._runner.drain()
            block_size = self._transfer.kv.block_size
            cause = non_finite.probe(self._backend, self._runner.dp_sync, block_size)
            self._runner.run_dummy_passes(0)
        except Exception as error:
            self._fail_step(error)
            raise
        self._control.abortable = False
        return Reply(not_finite=cause)

    def leave(self, call: Call) -> Reply:
        self._epoch = 0  # a new master counts from the start
        self._transfer.enter(0)
        if self._device_stopped:
            device.restart(self._placement.device_id)
            self._device_stopped = False
        if self._capacity and self._backend.can_rejoin:
            self._joined = False
            self._backend.leave()
            gc.collect()  # a failed pass's traceback can keep a connection open
            if not self._control.device_faulted:
                # A pass that was given up may hang. Then so must this, for the rank to be replaced.
                device.synchronize(self._spec.device)
        elif self._health().healthy:
            self._runner.reset()
        self._control.open()
        return Reply(health=self._health())

    def change_loras(self, call: Call) -> Reply:
        return self._lora.change(call.change_loras)

    def count_lora_users(self, call: Call) -> Reply:
        return Reply(users=0 if self._rank_in_group else self._runner.users(call.count_lora_users))

    def start_trace(self, call: Call) -> Reply:
        name = call.start_trace
        rank = name.first_rank + self._placement.rank
        self._profiler.start(f"{name.prefix}_rank{rank}_{name.time}")
        return Reply()

    def stop_trace(self, call: Call) -> Reply:
        return Reply(message=str(self._profiler.stop()))

    def discard_trace(self, call: Call) -> Reply:
        self._profiler.discard()
        return Reply()

    # The control lane

    def hold(self, call: Call) -> Reply:
        return Reply(last_started=self._control.hold())

    def abandon(self, call: Call) -> Reply:
        if call.abandon.group == self._group:
            self._control.abandon(call.abandon.epoch, call.abandon.after)
        self._control.release()
        return Reply()

    def stage_lora(self, call: Call) -> Reply | Future[Reply]:
        return self._lora.stage(call.stage_lora)

    def unstage_lora(self, call: Call) -> Reply:
        return self._lora.unstage(call.unstage_lora)

    # The transfer lane

    def offer(self, call: Call) -> Reply:
        return Reply(source=self._transfer.offer(call.offer))

    def fetch(self, call: Call) -> Reply | Future[Reply]:
        return self._transfer.fetch(call.fetch) if call.fetch.group == self._group else Reply()

    # The recovery lane

    def halt(self, call: Call) -> Reply:
        self._control.halt(call.halt.abort)
        if call.halt.abort and self._joined and self._replier.has_unanswered:
            self._fail(HaltedError("the forward pass was aborted"))
        if call.halt.abort and self._capacity and not self._device_stopped:
            self._device_stopped = device.stop(self._spec.device, self._placement.device_id)
        done = "paused, and the device is stopped" if self._device_stopped else "paused"
        return Reply(message=done, health=self._health())

    def clear_transfers(self, call: Call) -> Reply:
        ended = self._transfer.end_pulls("clear-transfers ended the pull")
        return Reply(message=f"ended {ended} pulls" if ended else "no KV transfer is queued")

    def _run(self, request: Round.Request, skip: bool) -> Callable[[], Reply]:
        """Returns what makes the reply, once all that has been launched is done."""
        body = request.body
        drops = not body and not request.HasField("locks")
        if request.epoch != self._epoch or drops:
            self._runner.reset()  # first, as the new epoch's pulls may write any block
            self._epoch = request.epoch
            self._transfer.enter(0 if drops else request.epoch)
        if skip or drops:
            response = SKIPPED
        elif body:
            if request.HasField("pulls"):
                self._runner.tables.apply_pulls(request.pulls)
            parsed = RunRequest.FromString(body)
            if self._profiler.is_on:
                with self._profiler.step(parsed):
                    response = self._runner.start(parsed)
            else:
                response = self._runner.start(parsed)
        else:
            response = self._apply_locks(request.locks)
        return partial(self._reply_with, response)

    def _apply_locks(self, locks: Locks) -> RunResponse:
        try:
            self._runner.validator.check_written("tokens", locks.block_ids, locks.tokens)
        except Refusal as refusal:
            return RunResponse(error=refusal.error(request="export"))
        self._runner.tables.recheck(locks.block_ids)
        return self._transfer.apply(locks)

    def _reply_with(self, response: RunResponse) -> Reply:
        result = response.result
        if self._rank_in_group:
            return Reply(wait_ns=result.wait_ns, run_ns=result.run_ns)
        return Reply(
            run=response.SerializeToString(),
            stepped=response.HasField("result"),
            wait_ns=result.wait_ns,
            run_ns=result.run_ns,
            computed_tokens=result.computed_tokens,
            sampled_tokens=len(result.token_ids),
            non_finite_sequences=sum(each.code == CODE_DATA_LOSS for each in result.refused),
        )

    def _health(self) -> RankHealth:
        fits_a_new_mesh = self._backend.can_rejoin or not self._capacity
        return RankHealth(
            healthy=self._joined and not self._control.broken,
            reusable=fits_a_new_mesh and not (self._load_failed or self._control.device_faulted),
        )

    def _fail_step(self, error: Exception) -> None:
        self._control.abortable = False
        self._fail(error)

    def _fail(self, error: Exception) -> None:
        """On any thread."""
        self._control.fail(error)
        if self._joined:
            self._replier.fail(error)
