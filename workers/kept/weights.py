"""A rank's weights as its backend has processed them: named runs of bytes, and notes on them.

In the store, `IN_PLACE` names the version that the chunks hold in full, and `ASIDE` has a copy of
the one that an update replaces. A worker that is killed at any point leaves both true.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stepring._shared.kept_names import WEIGHTS, WEIGHTS_ASIDE, WEIGHTS_IN_PLACE, holders_of
from workers.errors import ConfigError, OutOfMemoryError, WorkerError
from workers.platform import device as devices
from workers.platform.memory import available_host_bytes, format_bytes
from workers.platform.shareable.base import HUGE_PAGE, Driver, Mapping, round_up
from workers.platform.shareable.host import HostMapping
from workers.store import Store, new_memfd

ALIGNMENT = 512  # as torch's allocators for cuda and npu have
_INDEX = f"{WEIGHTS}index"
_LEAST_CHUNK_BYTES = 16 << 20


class KeptWeights:
    def __init__(
        self,
        device: torch.device,
        driver: Driver | None = None,
        store: Store | None = None,
        version: int = 0,
    ) -> None:
        """Without a driver they are in ordinary memory, and end with this worker."""
        self.notes: dict[str, Any] = {}  # JSON, of which the backend says what it means
        self.bytes: dict[str, Tensor] = {}
        self.is_shared = driver is not None
        self._device, self._driver, self.version = device, driver, version
        self._store = store if store and driver else Store()
        self._chunks: list[tuple[Mapping, int]] = []  # with their sizes
        self._places: dict[str, tuple[int, int, int]] = {}  # a chunk, an offset and a size
        self._used = 0  # of the last chunk
        self._is_replacing = False
        self.found = has_weights(self._store, version)
        if self.found:
            self._map_again()
            self.settle(version)
        else:
            self._discard()

    @property
    def needs_values(self) -> bool:
        """If not, `bytes` has them all, and no checkpoint is to be read."""
        return self._is_replacing or not self.found

    @property
    def size(self) -> int:
        return sum(map(len, self.bytes.values()))

    def reserve(self, size: int) -> None:
        """Makes room for what is taken next, of which each is rounded up to `ALIGNMENT`."""
        if self._driver:
            size = round_up(size, self._driver.granularity)
            devices.release_cached(self._device)
            fd = self._driver.create(size)
            self._store.change({f"{WEIGHTS}{len(self._chunks)}": fd})
            self._chunks.append((self._driver.map(fd, size), size))
        elif self._device.type == "cpu":
            size = round_up(size, HUGE_PAGE)
            self._chunks.append((HostMapping(size), size))
        self._used = 0

    def take(self, name: str, size: int) -> Tensor:
        """Bytes for the caller to fill. During `replacing`, those that the name has already."""
        if self._is_replacing:
            if name not in self.bytes or len(self.bytes[name]) != size:
                raise does_not_fit(name)
        elif not size or not (self._driver or self._device.type == "cpu"):
            self.bytes[name] = torch.empty(size, dtype=torch.uint8, device=self._device)
            self._places[name] = 0, 0, size
        else:
            if not self._chunks or self._used + size > self._chunks[-1][1]:
                self.reserve(max(size, _LEAST_CHUNK_BYTES))
            mapping, offset = self._chunks[-1][0], self._used
            mapping.prepare_to_write(offset, size)
            self.bytes[name] = mapping.tensor(offset, size)
            self._places[name] = len(self._chunks) - 1, offset, size
            self._used += round_up(size, ALIGNMENT)
        return self.bytes[name]

    def seal(self) -> None:
        """Ends a load. Until then, the next worker would start over."""
        if not self.found:
            sizes = [size for _, size in self._chunks]
            self._store.write(_INDEX, json.dumps([sizes, self._places, self.notes]).encode())
            self._mark_in_place(self.version)

    def disown(self) -> None:
        """They stay usable, but the next worker does not find them."""
        self._discard()
        self._store, self.is_shared = Store(), False

    def _discard(self) -> None:
        for prefix in (WEIGHTS_IN_PLACE, WEIGHTS_ASIDE, WEIGHTS):
            self._store.drop(*self._store.names(prefix))

    @contextmanager
    def replacing(self, version: int) -> Iterator[None]:
        """Around the writing of new values. The old wait on the host; an error restores them."""
        self.settle(old := self.version)
        self._set_aside(old)
        self._is_replacing = True
        try:
            yield
            self._mark_in_place(version)
        except Exception:
            self.settle(old)
            raise
        finally:
            self._is_replacing = False

    def settle(self, version: int) -> None:
        """Leaves this version in place, and frees any other."""
        if not self._has(WEIGHTS_IN_PLACE, version):
            if (fd := self._store.fd(f"{WEIGHTS_ASIDE}{version}")) is None:
                raise WorkerError(f"version {version} of the weights is not in this worker")
            self._store.drop(*self._store.names(WEIGHTS_IN_PLACE))
            self._put_back(fd)
            self._mark_in_place(version)
        self._store.drop(*self._store.names(WEIGHTS_ASIDE))

    def _has(self, prefix: str, version: int) -> bool:
        return self._store.fd(f"{prefix}{version}") is not None

    def _mark_in_place(self, version: int) -> None:
        devices.synchronize(self._device.type)
        self._store.write(f"{WEIGHTS_IN_PLACE}{version}", b"")
        self.version = version

    def _map_again(self) -> None:
        assert self._driver
        sizes, self._places, self.notes = json.loads(self._store.read(_INDEX) or b"")
        for number, size in enumerate(sizes):
            fd = self._store.fd(f"{WEIGHTS}{number}")
            assert fd is not None
            self._chunks.append((self._driver.map(fd, size), size))
        nothing = torch.empty(0, dtype=torch.uint8, device=self._device)
        for name, (chunk, offset, size) in self._places.items():
            self.bytes[name] = self._chunks[chunk][0].tensor(offset, size) if size else nothing

    def _paired_with(self, aside: HostMapping) -> Iterator[tuple[Tensor, Tensor]]:
        offset = 0
        for name in sorted(self.bytes):
            if size := len(self.bytes[name]):
                yield self.bytes[name], aside.tensor(offset, size)
                offset += size

    def _set_aside(self, version: int) -> None:
        require_host_room(size := round_up(self.size, HUGE_PAGE))
        with os.fdopen(new_memfd("old-weights", size)) as file:
            aside = HostMapping(size, file.fileno())
            aside.prepare_to_write(0, size)  # huge pages are also several times quicker to get
            for ours, saved in self._paired_with(aside):
                saved.copy_(ours)
            put = {f"{WEIGHTS_ASIDE}{version}": os.dup(file.fileno())}
        self._store.change(put, self._store.names(WEIGHTS_IN_PLACE))

    @torch.inference_mode()
    def _put_back(self, fd: int) -> None:
        for ours, saved in self._paired_with(HostMapping(os.fstat(fd).st_size, fd)):
            ours.copy_(saved)


def has_weights(store: Store, version: int) -> bool:
    return any(store.fd(name) is not None for name in holders_of(version))


def require_host_room(size: int) -> None:
    """On the host no allocation fails: the kernel kills a process once the pages are written."""
    if size > (available := available_host_bytes()):
        raise OutOfMemoryError(
            f"an update needs {format_bytes(size)} of the host's memory for this rank, and only "
            f"{format_bytes(available)} is free: free some memory, or restart with the new weights"
        )


def does_not_fit(name: str) -> ConfigError:
    return ConfigError(
        f"{name} is stored in another shape or type than the running model's: save the "
        "checkpoint as that one was, or restart with it"
    )
