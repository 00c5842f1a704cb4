"""Where the ranks of a mesh meet, and which interface their collectives use."""

import os
import socket
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from stepring.v1.worker_pb2 import Spec, Store
from workers.errors import ConfigError, WorkerError
from workers.platform.ascend import hccl

STORE_TIMEOUT = timedelta(seconds=60)


class Rendezvous:
    def __init__(self, spec: Spec, rank: int) -> None:
        self._folder = Path(spec.scratch_dir)
        self._rank = rank
        self._store: object = None

    def host(self, where: Store) -> str:
        """Left to itself, torch would listen on every interface. Ranks use this store instead."""
        self._store = None
        family = socket.AF_INET6 if ":" in where.ip else socket.AF_INET
        try:
            listener = socket.create_server((where.ip, where.port), family=family, backlog=1024)
        except OSError as error:
            raise ConfigError(
                f"cannot open the rendezvous on {where.ip}, port {where.port}: {error.strerror}. "
                "Nodes must reach each other without NAT; or choose another --rendezvous-port"
            ) from None
        port = listener.getsockname()[1]
        self._store = TCPStore(
            where.ip,
            port,
            is_master=True,
            timeout=STORE_TIMEOUT,
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=listener.detach(),
        )
        host = f"[{where.ip}]" if family == socket.AF_INET6 else where.ip
        return f"tcp://{host}:{port}"

    def init_method(self, rendezvous: str) -> str:
        """`rendezvous` is one that `host` gave, or `MESH-TOKEN` for a mesh on this node alone."""
        if (url := urlsplit(rendezvous)).hostname:
            hccl.use_address(_use_route_to(url.hostname))
            return rendezvous
        _use_route_to("127.0.0.1")
        # A cleaner of /tmp may have removed it, and torch would wait for it to appear.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._folder.lstat().st_uid != os.geteuid():
            raise WorkerError(f"{self._folder} now belongs to another user. Restart the daemon")
        if self._rank == 0:
            for file in self._folder.glob(rendezvous.partition("-")[0] + "-*"):
                if file.name != rendezvous:
                    file.unlink(missing_ok=True)
        return f"file://{self._folder / rendezvous}"


def _use_route_to(peer: str) -> str:
    """gloo would go by the host name, which may be loopback, or a network that others can reach.

    Returns this node's address on that route.
    """
    family = socket.AF_INET6 if ":" in peer else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((peer, 9))  # sends nothing
        own: str = route.getsockname()[0]
    os.environ.setdefault("VLLM_HOST_IP", own)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    return own
