"""A rank's place on the network, opened on first use: gRPC and Mooncake survive no fork."""

import threading
from typing import TYPE_CHECKING

from stepring.v1.worker_pb2 import Hosts, Spec, TransferSpec
from workers.placement import Placement
from workers.platform import device
from workers.transfer.transport import Inline, Transport

if TYPE_CHECKING:
    from workers.transfer.wire import Wire


class Endpoint:
    def __init__(self, spec: Spec, placement: Placement) -> None:
        self._spec, self._placement = spec, placement
        self._lock = threading.Lock()
        self._wire: Wire | None = None

    def host(self, hosts: Hosts) -> str:
        return self._spec.transfer.host or hosts.by_rank[self._placement.rank]

    def wire(self, hosts: Hosts) -> "Wire":
        """On any thread."""
        from workers.transfer.wire import Wire

        with self._lock:
            if not self._wire:
                # Mooncake's engine takes the device of the thread that makes it.
                device.set_device(self._spec.device, self._placement.device_id)
                transfer = self._spec.transfer
                self._wire = Wire(transfer, make_transport(transfer, self.host(hosts)))
            return self._wire


def make_transport(spec: TransferSpec, host: str) -> Transport:
    if spec.transport != "mooncake":
        return Inline()
    from workers.transfer.mooncake import Mooncake

    return Mooncake(spec, host)
