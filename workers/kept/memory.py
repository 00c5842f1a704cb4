"""Where one backend's weights and KV cache lie, and what it need not work out again."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from stepring._shared.kept_names import KV, MEMORY_OWNER, NOT_KEPT
from stepring.v1.worker_pb2 import Spec
from workers.errors import OutOfMemoryError
from workers.kept.weights import KeptWeights
from workers.platform import device as devices
from workers.platform.shareable import trial
from workers.platform.shareable.base import Driver, Mapping, round_up
from workers.store import Store

_FREEING_SECONDS = 5.0
_FACTS = "facts"
_TRIED = "tried"
_NO_WEIGHTS = "weights-not-kept"


class KeptMemory:
    def __init__(self, spec: Spec, store: Store, device: torch.device, obstacle: str = "") -> None:
        """`obstacle` is the backend's reason to keep nothing, if it has one."""
        self._store, self.device = store, device
        self._caches: dict[str, tuple[Mapping, str]] = {}  # with their names in the store
        self._driver, self.obstacle = None, obstacle
        if not spec.keep_memory:
            store.write(NOT_KEPT, b"the weights and KV are not kept: --no-keep-memory is set")
        elif obstacle:
            self._give_up(obstacle)
        elif store.fd(_TRIED) is not None or store.fd(NOT_KEPT) is None:
            self._driver = self._open()
        self.is_on = self._driver is not None
        driver = self._driver if store.fd(_NO_WEIGHTS) is None else None
        self.weights = KeptWeights(device, driver, store, spec.weights_version)
        # What the rank's first worker measured. Later ones find less free, since it is theirs.
        self.facts: dict[str, Any] = json.loads(store.read(_FACTS) or "{}")

    def remember(self, **facts: Any) -> None:
        self.facts |= facts
        if self.is_on:
            self._store.write(_FACTS, json.dumps(self.facts).encode())

    @property
    def may_hurry(self) -> bool:
        """Whether an earlier worker has passed the warm-up's tests, so that this one need not."""
        return bool(self.facts.get("warmed_up") and not self.facts.get("capturing"))

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Around a graph's capture between passes. If that fails, no later worker tries it."""
        self.remember(capturing=True)
        yield
        self.remember(capturing=False)

    def give_up_weights(self, why: str) -> None:
        """The rank's later workers load them from the files. The KV is still kept."""
        if self.weights.is_shared:
            self.weights.disown()
            self._store.write(_NO_WEIGHTS, b"")
            self._tell(f"the weights are not kept: {why}")

    def give_up_cache(self, why: str) -> None:
        self._store.drop(*self._store.names(f"{KV}cache/"))
        self._tell(f"the KV is not kept: {why}")

    def cache(self, name: str, size: int) -> tuple[Mapping, bool]:
        """Only if `is_on`. Also says whether it was there already. If not, it is all zeros.

        It takes the place of any of that name and another size, as there is no room for two.
        """
        assert self._driver
        prefix = f"{KV}cache/{name}/"
        stored, size = f"{prefix}{size}", round_up(size, self._driver.granularity)
        if held := self._caches.pop(name, None):
            if held[1] == stored:
                self._caches[name] = held
                return held[0], True
            held[0].close()
        found = (fd := self._store.fd(stored)) is not None
        if fd is None:
            self._store.drop(*self._store.names(prefix))
            fd = self._create(size, patience=_FREEING_SECONDS if held else 0)
        mapping = self._driver.map(fd, size)
        if not found:
            if not self._driver.is_zeroed:
                mapping.tensor(0, size).zero_()
                devices.synchronize(self.device.type)
            self._store.change({stored: fd})
        self._caches[name] = mapping, stored
        return mapping, found

    def _create(self, size: int, patience: float) -> int:
        """What was just dropped is freed only once the daemon has closed its descriptor too."""
        assert self._driver
        devices.release_cached(self.device)
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            with suppress(OutOfMemoryError):
                return self._driver.create(size)
            time.sleep(0.05)
        return self._driver.create(size)

    def _open(self) -> Driver | None:
        if self._store.fd(_TRIED) is not None:
            return trial.open_driver(self.device, self._store)
        try:
            driver = trial.open_driver(self.device, self._store)
            trial.try_out(driver)
        except (OSError, AttributeError, RuntimeError, OutOfMemoryError) as error:
            self._store.drop(*self._store.names(MEMORY_OWNER))
            self._give_up(f"the {self.device.type} device cannot share memory: {error}")
            return None
        self._store.write(_TRIED, b"")
        return driver

    def _give_up(self, why: str) -> None:
        self._tell(f"the weights and KV are not kept: {why}")

    def _tell(self, text: str) -> None:
        print(f"warning: {text}", flush=True)
        self._store.write(NOT_KEPT, text.encode(errors="replace"))
