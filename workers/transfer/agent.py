"""A rank's exports and pulls, each tied to the epoch that its main thread is in."""

import ipaddress
import threading
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from stepring.v1.executor_pb2 import CODE_ABORTED, KvInfo, RunResponse
from stepring.v1.peer_pb2 import Read, Source
from stepring.v1.worker_pb2 import Fetch, Hosts, Locks, Reply
from workers.backends.base import Backend
from workers.platform import device
from workers.transfer.endpoint import Endpoint
from workers.transfer.exports import Exports
from workers.transfer.pull import Pull
from workers.transfer.side_stream import SideStream

MAX_THREADS = 64

# A chunk is only ever read, and a writable copy would cost a pass over it.
warnings.filterwarnings("ignore", "The given buffer is not writable")


class TransferAgent:
    kv: KvInfo  # from `allocate` on

    def __init__(self, backend: Backend) -> None:
        self._spec, self._placement = backend.spec, backend.placement
        self._stream = SideStream(backend)
        self.exports = Exports(self._stream)
        self._endpoint = Endpoint(self._spec, self._placement)
        self._on_thread = partial(device.set_device, self._spec.device, self._placement.device_id)
        self._threads = ThreadPoolExecutor(MAX_THREADS, "kv-pull", self._on_thread)
        self._lock = threading.Lock()
        self._epoch = 0
        self._pulls: set[Pull] = set()
        self._source: Source | None = None

    # On the main thread

    def enter(self, epoch: int) -> None:
        """On its return nothing of an earlier epoch is read or written. 0 is no epoch."""
        if epoch:
            self._stream.follow()
        with self._lock:
            self._epoch = epoch
        self.exports.clear()
        self.end_pulls("the epoch is over")

    def apply(self, locks: Locks) -> RunResponse:
        if locks.handle:
            self.exports.lock(locks)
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
            host, first_port = self._endpoint.host(hosts), self._spec.transfer.port
            port = first_port and first_port + self._placement.local_rank
            port = self._endpoint.wire(hosts).listen(host, port, self._read, self._on_thread)
            self._source = Source(host="" if _is_wildcard(host) else host, port=port)
        return Source(host=self._source.host, port=self._source.port, kv=self.kv)

    def fetch(self, fetch: Fetch) -> Future[Reply]:
        pull = Pull(fetch, self.kv, self._stream)
        if fetch.handle:  # a ping writes nothing, and belongs to no epoch
            with self._lock:
                self._pulls.add(pull)
                stale = fetch.epoch != self._epoch
            pull.answer.add_done_callback(lambda _: self._forget(pull))
            if stale:
                pull.end(CODE_ABORTED, "the epoch is over")
                return pull.answer
        self._threads.submit(pull.run, self._endpoint, self._placement.rank)
        return pull.answer

    def _forget(self, pull: Pull) -> None:
        with self._lock:
            self._pulls.discard(pull)

    def _read(self, read: Read) -> memoryview:
        return self.exports.read(read, self.kv).numpy().data


def _is_wildcard(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_unspecified
    return False
