"""One handler for each field of `Call.body`, under that field's name."""

from stepring.v1.executor_pb2 import CODE_ABORTED, Error, RunRequest, RunResponse
from stepring.v1.worker_pb2 import Call, Findings, Reply
from workers import affinity, backends, device
from workers.backends.base import Backend, Placement
from workers.gate import Gate
from workers.runner import Runner
from workers.swap import BlockMover

SKIPPED = RunResponse(error=Error(code=CODE_ABORTED, message="the request's epoch is over"))


class Handlers:
    _backend: Backend  # from `load` on
    _runner: Runner  # from `allocate` on

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._gate = Gate()
        self._epoch = 0
        self._failed_epoch = 0

    def check(self, call: Call) -> Reply:
        findings = Findings(spec=call.check)
        device.check(findings)
        backends.check(findings)
        return Reply(findings=findings)

    def load(self, call: Call) -> Reply:
        spec = call.load
        affinity.bind(spec, self._placement)
        self._backend = backends.find(spec.backend)(spec, self._placement)
        kv = self._backend.load()
        kv.host_blocks = spec.swap_bytes // kv.layout.block_bytes
        return Reply(capacity=kv)

    def allocate(self, call: Call) -> Reply:
        kv = self._backend.allocate(call.allocate.device_blocks)
        kv.host_blocks = call.allocate.host_blocks
        self._runner = Runner(self._backend, BlockMover(self._backend, kv), kv)
        return Reply(capacity=kv)

    def run(self, call: Call) -> Reply:
        if not self._gate.admits(call.id, call.epoch) or call.epoch == self._failed_epoch:
            return Reply(run=SKIPPED.SerializeToString())
        try:
            if call.epoch != self._epoch:
                self._epoch = call.epoch
                self._runner.reset()
            response = self._runner.run(RunRequest.FromString(call.run))
        except Exception:
            # The steps behind this one count on KV that it may not have written.
            self._failed_epoch = call.epoch
            raise
        if self._placement.rank != 0:
            return Reply()
        return Reply(run=response.SerializeToString(), stepped=response.HasField("result"))

    def reset(self, call: Call) -> Reply:
        self._runner.reset()
        return Reply()

    def hold(self, call: Call) -> Reply:
        return Reply(last_started=self._gate.hold())

    def abandon(self, call: Call) -> Reply:
        self._gate.abandon(call.epoch, after=call.abandon)
        return Reply()
