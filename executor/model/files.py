"""A folder of the model on this node: its identity, and whether the files still have it."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import psutil

from executor.config.settings import Settings
from executor.errors import ConfigError, Fault
from executor.logs import log
from executor.model.config import Model
from executor.model.identity import parts_of
from stepring.identity.folder import Loader, ModelFolder
from stepring.identity.parts import Parts, differences, in_order, without_weights
from stepring.identity.samples import sampled_fingerprint
from stepring.v1.worker_pb2 import Spec

READS = 3  # of files that change while they are read

T = TypeVar("T")


class ModelChanged(Fault):
    """The files are another model's now, so no worker may load them."""


class ModelFiles:
    """The files are hashed while the workers import and load, and verified after each load."""

    def __init__(self, settings: Settings) -> None:
        self.is_open = False
        self.identity: Parts = {}  # once it is known
        self.description: dict[str, str] = {}  # its parts that lie in files, but for the weights
        self.first_stamp = ""  # of the files that had it
        self.change = ""  # why no worker could read the model now
        self._settings = settings
        loader = Loader.of(settings.backend or "", settings.backend_options)
        self._folder = ModelFolder(Path(settings.model), loader)
        self._early: Parts = {}
        self._from_settings: Parts = {}
        self._loaded: Parts = {}  # the parts that lie in files that workers read
        self._stamp = ""  # of the files that `change` speaks of
        self._has_warned = False
        self._identified = asyncio.Event()
        self._reading = asyncio.Lock()

    @property
    def path(self) -> Path:
        return self._folder.path

    async def read_ahead(self) -> None:
        """Starts on a local folder before anything else reads it. Errors come up again later."""
        async with self._reading:
            with suppress(Fault, OSError, RuntimeError):
                folder = self._folder
                folder.path = folder.path.expanduser().resolve()
                self._early = await self._in_thread(lambda _: self._resolved_parts())
                # Weights that the page cache cannot keep until the load are read along with it.
                if await self._in_thread(lambda _: self._fits_the_page_cache()):
                    await self._in_thread(folder.weight_parts)

    def open(self, model: Model, spec: Spec) -> None:
        """Once all files are there."""
        self.is_open, self._folder.path = True, model.folder
        self._folder.loader = loader = Loader.of(spec.backend, self._settings.backend_options)
        self._from_settings = parts_of(model, spec, loader)

    def another(self, folder: Path) -> "ModelFiles":
        """Of the same settings, and open."""
        other = ModelFiles(self._settings)
        other.is_open, other._from_settings = True, self._from_settings
        other._folder = ModelFolder(folder, self._folder.loader)
        other._folder.content_hashes.update(self._folder.content_hashes)
        return other

    async def describe(self) -> dict[str, str]:
        """What `description` will be. It reads no weights."""
        folder = self._folder
        return await self._in_thread(lambda _: {**self._resolved_parts(), **folder.config_parts()})

    async def identified(self) -> Parts:
        await self._identified.wait()
        return self.identity

    async def before_load(self) -> str:
        """As `verify`, but a first load does not wait for the identity."""
        if self._identified.is_set():
            return await self.verify()
        return await self.stamp()

    async def stamp(self) -> str:
        return await self._in_thread(lambda _: self._folder.stamp())

    async def verify(self) -> str:
        """Gives the files' stamp, or raises ModelChanged. It reads only those that were touched."""
        await self._identified.wait()
        async with self._reading:
            try:
                if await self.stamp() != self._stamp:
                    self._stamp = ""
                    self.change = self.change or self._changed("its files are being compared")
                    self._stamp, parts = await self._in_thread(self._read_loaded)
                    found = differences(self._loaded, "the workers", parts, "disk")
                    self._conclude(found and self._changed(found))
            except Fault as fault:
                self._stamp = ""
                self._conclude(str(fault))
                raise
            if self.change:
                raise ModelChanged(self.change)
            return self._stamp

    async def identify(self) -> None:
        async with self._reading:
            self._stamp, self._loaded = await self._in_thread(self._read_loaded)
            resolved = await self._in_thread(lambda _: self._resolved_parts())
        # transformers has read these files in between.
        if found := self._early and differences(self._early, "first sight", resolved, "disk"):
            raise ModelChanged(self._changed(found))
        self.identity = in_order({**resolved, **self._loaded, **self._from_settings})
        self.description = without_weights({**resolved, **self._loaded})
        self.first_stamp = self._stamp
        self._identified.set()

    async def sample(self) -> str:
        """The weights' fingerprint in release 0.1.0. They are in the page cache by then."""
        await self._identified.wait()
        return await self._in_thread(partial(sampled_fingerprint, self.path))

    def _read_loaded(self, cancelled: threading.Event) -> tuple[str, Parts]:
        folder = self._folder
        for _ in range(READS):
            stamp = folder.stamp()
            with suppress(FileNotFoundError):
                parts = folder.config_parts() | folder.weight_parts(cancelled)
                if folder.stamp() == stamp:
                    return stamp, parts
        raise Fault(f"the model in {folder.path} is being written to")

    def _resolved_parts(self) -> Parts:
        return self._folder.config_keys() | self._folder.text_parts()

    def _fits_the_page_cache(self) -> bool:
        size = sum(file.stat().st_size for file in self._folder.weight_files())
        return size < psutil.virtual_memory().available / 2

    def _changed(self, how: str) -> str:
        return f"the model in {self._folder.path} has changed since the daemon started: {how}"

    def _conclude(self, change: str) -> None:
        if change and not self._has_warned:
            log.warning(f"this node cannot load the model again: {change}")
        elif self._has_warned and not change:
            log.info(f"the files in {self._folder.path} are the loaded model's again")
        self.change, self._has_warned = change, bool(change)

    async def _in_thread(self, read: Callable[[threading.Event], T]) -> T:
        cancelled = threading.Event()
        try:
            return await asyncio.to_thread(read, cancelled)
        except OSError as error:
            kind = ConfigError if isinstance(error, PermissionError) else Fault
            where = error.filename or self._folder.path
            raise kind(f"cannot read the model's {where}: {error.strerror}") from None
        finally:
            cancelled.set()
