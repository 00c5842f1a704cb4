"""A worker's life in its mesh: it loads, joins, is halted, leaves, and joins again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from stepring.v1.executor_pb2 import KvInfo
from stepring.v1.worker_pb2 import NewWeights, RankHealth, Spec
from workers.backends import registry
from workers.distributed.rendezvous import Rendezvous
from workers.engine.kept_kv import KeptKv, Seal
from workers.engine.runner import Runner
from workers.engine.stages.runner import StageRunner
from workers.engine.swap import BlockMover
from workers.errors import HaltedError
from workers.placement import Placement
from workers.platform import affinity, device
from workers.rpc.replier import Replier
from workers.rpc.step_control import StepControl
from workers.transfer.agent import TransferAgent


class Rank:
    # From `allocate` on.
    kv: KvInfo
    kept: KeptKv
    mover: BlockMover
    runner: Runner
    replier: Replier

    def __init__(self, spec: Spec, placement: Placement) -> None:
        self.spec = spec
        self.placement = placement
        self.group = placement.rank // (spec.tp * spec.cp * max(1, spec.pp))
        self.backend = registry.for_spec(spec)(spec, placement)
        self.leads_group = self.backend.leads_group
        self.rendezvous = Rendezvous(spec, placement.rank)
        self.control = StepControl(placement.store)
        self.transfer = TransferAgent(self.backend)
        self.epoch = 0
        self.unsettled_weights: NewWeights | None = None  # in the midst of an update
        self.device_stopped = False
        self._capacity: KvInfo | None = None  # once the weights are loaded
        self._joined = False  # from `allocate` until its collectives are closed
        self._load_failed = False
        self._host_blocks: int | None = None  # that the mover has

    def load(self, rendezvous: str) -> KvInfo:
        self._joined = False
        self.spec.rendezvous = self.rendezvous.init_method(rendezvous)
        if self._capacity:
            self.backend.rejoin()
            return self._capacity
        self._load_failed = True  # unless it gets through
        affinity.bind(self.spec, self.placement)
        self._capacity = kv = self.backend.load()
        kv.host_blocks = self.spec.swap_bytes // kv.layout.block_bytes
        self._load_failed = False
        return kv

    def allocate(self, wanted: KvInfo) -> KvInfo:
        store = self.placement.store
        was_sealed = Seal(store).set(False)
        self.backend.states = wanted.states
        try:
            self.kv = kv = self.backend.allocate(wanted.device_blocks)
        except Exception as error:
            self.fail_step(error)
            raise
        kv.host_blocks = wanted.host_blocks
        has_blocks = was_sealed and self.backend.kv_found
        if self._host_blocks != kv.host_blocks:
            self.mover, self._host_blocks = BlockMover(self.backend, kv), kv.host_blocks
            has_blocks &= self.mover.found
        self.kept = KeptKv(kv, store, has_blocks)
        runner = StageRunner if self.spec.pp > 1 else Runner
        self.runner = runner(self.backend, self.mover, kv, self.transfer.exports.leased, self.kept)
        self.replier = Replier(
            self.runner.launcher, self.control, self.spec.device, self.placement.device_id
        )
        self.transfer.kv = kv
        self._joined, self.control.broken = True, False
        return kv

    def halt(self, abort: bool) -> None:
        """On the recovery lane's thread."""
        self.control.halt(abort)
        if abort and self._joined and self.replier.has_unanswered:
            self._fail(HaltedError("the forward pass was aborted"))
        if abort and self._capacity and not self.device_stopped:
            self.device_stopped = device.stop(self.spec.device, self.placement.device_id)

    def leave(self) -> None:
        self.epoch = 0  # a new master counts from the start
        self.transfer.enter(0)
        if self.device_stopped:
            device.restart(self.placement.device_id)
            self.device_stopped = False
        if self._capacity and self.backend.can_rejoin:
            self._joined = False
            self.backend.leave()
            gc.collect()  # a failed pass's traceback can keep a connection open
            if not self.control.device_faulted:
                # A pass that was given up may hang. Then so must this, for the rank to be replaced.
                device.synchronize(self.spec.device)
        elif self.health().healthy:
            with self.kept.preserved():
                self.runner.reset()
        self.control.open()

    def drain(self) -> None:
        if self._joined and not self.control.broken:
            try:
                self.runner.drain()
            except Exception as error:
                self.fail_step(error)  # which the calls that await a reply report

    def health(self) -> RankHealth:
        fits_a_new_mesh = self.backend.can_rejoin or not self._capacity
        is_sound = self.unsettled_weights is None and not self.control.device_faulted
        return RankHealth(
            healthy=is_sound and self._joined and not self.control.broken,
            reusable=is_sound and fits_a_new_mesh and not self._load_failed,
        )

    @contextmanager
    def stepping(self, call_id: int) -> Iterator[int]:
        """Around work that a halt may abort. Gives the last epoch whose requests it must skip."""
        ended_epoch = self.control.enter(call_id)
        try:
            yield ended_epoch
        except Exception as error:
            self.fail_step(error)
            raise
        self.control.abortable = False

    def fail_step(self, error: Exception) -> None:
        self.control.abortable = False
        self._fail(error)

    def _fail(self, error: Exception) -> None:
        """On any thread."""
        self.control.fail(error)
        if self._joined:
            self.replier.fail(error)
