"""A rank's exports and pulls, each tied to the epoch that its main thread is in."""

import ipaddress
import threading
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from stepring.v1.executor_pb2 import CODE_ABORTED, KvInfo, RunResponse
from stepring.v1.peer_pb2 import Read, Source
from stepring.v1.worker_pb2 import Fetch, Hosts, Locks, Reply
from workers.backends.base import Backend
from workers.platform import device
from workers.transfer.exports import Exports
from workers.transfer.pull import Pull
from workers.transfer.side_stream import SideStream
from workers.transfer.transport import make_transport

if TYPE_CHECKING:
    from workers.transfer.wire import Wire

MAX_THREADS = 64

# A chunk is only ever read, and a writable copy would cost a pass over it.
warnings.filterwarnings("ignore", "The given buffer is not writable")


class TransferAgent:
    kv: KvInfo  # from `allocate` on

    def __init__(self, backend: Backend) -> None:
        self.exports = Exports(backend)
        self._backend = backend
        self._spec = backend.spec
        self._on_thread = partial(
            device.set_device, backend.spec.device, backend.placement.device_id
        )
        self._threads = ThreadPoolExecutor(MAX_THREADS, "kv-pull", self._on_thread)
        self._side = SideStream(backend.spec.device)
        self._lock = threading.Lock()
        self._epoch = 0
        self._pulls: set[Pull] = set()
        self._opening = threading.Lock()
        self._wire: Wire | None = None
        self._source: Source | None = None

    # On the main thread

    def enter(self, epoch: int) -> None:
        """On its return nothing of an earlier epoch is read or written. 0 is no epoch."""
        if epoch:
            self._side.follow()
        with self._lock:
            self._epoch = epoch
        self.exports.clear()
        self.end_pulls("the epoch is over")

    def apply(self, locks: Locks) -> RunResponse:
        if locks.handle:
            self.exports.lock(locks, self._side.mark())
        self.exports.unlock(locks.unlock)
        return RunResponse(handle=locks.handle)

    # On other threads

    def end_pulls(self, why: str) -> int:
        with self._lock:
            pulls = list(self._pulls)
        for pull in pulls:
            pull.end(CODE_ABORTED, why)
        return len(pulls)

    def offer(self, hosts: Hosts) -> Source:
        if not self._source:
            host, first_port = self._host(hosts), self._spec.transfer.port
            port = first_port and first_port + self._backend.placement.local_rank
            port = self._open(hosts).listen(host, port, self._read, self._on_thread)
            self._source = Source(host="" if _is_wildcard(host) else host, port=port)
        return Source(host=self._source.host, port=self._source.port, kv=self.kv)

    def fetch(self, fetch: Fetch) -> Future[Reply]:
        pull = Pull(fetch, self.kv, self._write)
        if fetch.handle:  # a ping writes nothing, and belongs to no epoch
            with self._lock:
                self._pulls.add(pull)
                stale = fetch.epoch != self._epoch
            pull.answer.add_done_callback(lambda _: self._forget(pull))
            if stale:
                pull.end(CODE_ABORTED, "the epoch is over")
                return pull.answer
        wire = partial(self._open, fetch.hosts)
        self._threads.submit(pull.run, wire, self._backend.placement.rank, self._wait_for_passes)
        return pull.answer

    def _forget(self, pull: Pull) -> None:
        with self._lock:
            self._pulls.discard(pull)

    def _read(self, read: Read) -> memoryview:
        with self._side.copying():
            return self.exports.read(read, self.kv).numpy().data

    def _wait_for_passes(self) -> None:
        """One that is still queued may use a pull's blocks for their last owner."""
        self._side.mark()()

    def _write(self, block_ids: list[int], data: Tensor) -> None:
        with self._side.copying():  # or the write would outlast the fence
            self._backend.write_blocks(block_ids, data)

    def _open(self, hosts: Hosts) -> "Wire":
        from workers.transfer.wire import Wire

        with self._opening:
            if not self._wire:
                self._on_thread()  # Mooncake's engine takes the device of the thread that makes it
                spec = self._spec.transfer
                self._wire = Wire(spec, make_transport(spec, self._host(hosts)))
            return self._wire

    def _host(self, hosts: Hosts) -> str:
        return self._spec.transfer.host or hosts.by_rank[self._backend.placement.rank]


def _is_wildcard(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_unspecified
    return False
