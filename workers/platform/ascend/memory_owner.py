"""The process that owns a rank's kept memory on an NPU, and runs nothing on it.

CANN's shareable handle is only a number. It is good while the process that exported it lives, and
only that process can admit another. So this one makes a socket stand for each allocation, and
frees the allocation once every copy of the other end is closed. It ends with its last socket,
which is when the daemon and its workers have gone, however they did.
"""

import json
import os
import select
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

from workers.errors import OutOfMemoryError
from workers.platform.ascend import acl

TIMEOUT = 120.0  # it may have to open the device first
_MAX_MESSAGE_BYTES = 4096


def start(device_id: int) -> int:
    """Gives the descriptor that `create` takes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(device_id)],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # the daemon kills a dead worker's process group
        ).returncode = 0  # so that Popen does not expect to reap it
    return ours.detach()


def create(owner: int, size: int) -> int:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        _ask(owner, size, theirs.fileno())
        return ours.detach()


def admit_this_process(allocation: int) -> int:
    """Gives the shareable handle."""
    return _ask(allocation, acl.own_pid())


def _ask(fd: int, number: int, *fds: int) -> int:
    """The answer has a socket of its own, so a dead worker's never reaches the next."""
    answers, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with answers, theirs, socket.socket(fileno=os.dup(fd)) as owner:
        with suppress(ConnectionError):
            socket.send_fds(owner, [b"%d" % number], [theirs.fileno(), *fds])
        theirs.close()
        answers.settimeout(TIMEOUT)
        if not (data := answers.recv(_MAX_MESSAGE_BYTES)):
            raise ConnectionError("the process that held the NPU's kept memory has ended")
    answer = json.loads(data)
    if "error" in answer:
        raise (OutOfMemoryError if answer["is_full"] else RuntimeError)(answer["error"])
    return int(answer["value"])


class _MemoryOwner:
    def __init__(self, device_id: int, requests: socket.socket) -> None:
        self._device_id = device_id
        self._is_open = False
        # For each socket but `requests`, an allocation's handle and its shareable handle.
        self._sockets: dict[socket.socket, tuple[int, int] | None] = {requests: None}

    def serve(self) -> None:
        while self._sockets:
            # The newest first, so that what was dropped is freed before its successor is made.
            for ready in reversed(select.select(self._sockets, [], [])[0]):
                self._take(ready)

    def _take(self, ready: socket.socket) -> None:
        data, fds, _, _ = socket.recv_fds(ready, _MAX_MESSAGE_BYTES, 2)
        if not data:
            if handles := self._sockets.pop(ready):
                acl.free(handles[0])
            ready.close()
            return
        asker, *allocation = (socket.socket(fileno=fd) for fd in fds)
        answer: dict[str, Any] = {"value": 0}
        try:
            if handles := self._sockets[ready]:
                acl.admit(handles[1], int(data))
                answer["value"] = handles[1]
            else:
                self._sockets[allocation[0]] = self._allocate(int(data))
        except Exception as error:
            answer = {"error": str(error), "is_full": isinstance(error, OutOfMemoryError)}
        with asker, suppress(ConnectionError):
            asker.send(json.dumps(answer).encode())

    def _allocate(self, size: int) -> tuple[int, int]:
        if not self._is_open:
            acl.open_device(self._device_id)
            self._is_open = True
        handle = acl.allocate(self._device_id, size)
        try:
            return handle, acl.export(handle)
        except Exception:
            acl.free(handle)
            raise


if __name__ == "__main__":
    _MemoryOwner(int(sys.argv[1]), socket.socket(fileno=0)).serve()
