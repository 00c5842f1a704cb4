"""The adapters that a rank has.

A load has two halves. `stage` reads the files beside the steps, and may fail on any rank. `change`
comes on the step lane, so all ranks agree on which steps have the adapter. What was read stays in
the store, so the rank's next worker needs no files.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from stepring.v1 import lora_pb2 as pb
from stepring.v1.worker_pb2 import LoraChange, Reply
from workers.backends.base import Backend
from workers.errors import WorkerError
from workers.lora.errors import AdapterError
from workers.lora.files import read_adapter
from workers.lora.packing import pack, unpack
from workers.lora.slots import LoraSlots
from workers.sequence import Adapter

KEPT = "lora/"


class _Staged(NamedTuple):
    adapter: Adapter
    packed: bytes | None  # unless the store has it


class LoraManager:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._loaded = backend.adapters
        self._store = backend.placement.store
        self._staged: _Staged | None = None
        self._reader = ThreadPoolExecutor(1, "lora")

    def stage(self, wanted: pb.LoraAdapter) -> Reply | Future[Reply]:
        loaded = self._loaded.get(wanted.name)
        if loaded and loaded.digest == wanted.digest:  # this rank has outlived a fault
            return Reply(staged=pb.LoraResult(outcome=pb.LORA_OUTCOME_DONE, adapter=wanted))
        return self._reader.submit(lambda: Reply(staged=self._stage(wanted)))

    def unstage(self, name: str) -> Reply:
        """Behind a read that may still be running, but without waiting for it."""
        self._reader.submit(self._unstage, name)
        return Reply()

    def change(self, change: LoraChange) -> Reply:
        kept = {(each.name, each.digest) for each in change.keep}
        for adapter in list(self._loaded.values()):
            if (adapter.name, adapter.digest) not in kept:
                self._slots.remove(self._loaded.pop(adapter.name).weights)
                adapter.weights = None
        wanted = {KEPT + each.digest for each in change.keep}
        if unwanted := set(self._store.names(KEPT)) - wanted:
            self._store.drop(*unwanted)
        if change.HasField("add") and change.add.name not in self._loaded:
            (staged, packed), self._staged = self._staged or (None, None), None
            if not staged or (staged.name, staged.digest) != (change.add.name, change.add.digest):
                raise WorkerError(f"the adapter {change.add.name!r} was not read on this rank")
            self._slots.add(staged.weights)
            self._loaded[staged.name] = staged
            if packed:
                self._store.write(KEPT + staged.digest, packed)
        return Reply()

    @property
    def _slots(self) -> LoraSlots[Any]:
        if self._backend.lora is None:
            raise AdapterError(pb.LORA_OUTCOME_DISABLED, "this backend takes no adapters")
        return self._backend.lora

    def _stage(self, wanted: pb.LoraAdapter) -> pb.LoraResult:
        self._staged = None
        spec, folder = self._backend.spec, Path(wanted.path)
        try:
            dtype = getattr(torch, spec.dtype)
            if kept := self._store.read(KEPT + wanted.digest):
                adapter = unpack(kept, wanted.digest)
            else:
                adapter = read_adapter(folder, self._slots.modules, spec.max_lora_rank, dtype)
            if wanted.digest not in ("", adapter.digest):
                raise AdapterError(
                    pb.LORA_OUTCOME_BAD_PATH, f"{folder} has changed since it was loaded"
                )
            packed = None if kept else pack(adapter)  # first, as a backend may change the tensors
            ready = Adapter(wanted.name, adapter.digest, self._slots.prepare(adapter))
            self._staged = _Staged(ready, packed)
        except AdapterError as error:
            message = str(error).encode(errors="replace")[:2000].decode(errors="ignore")
            return pb.LoraResult(outcome=error.outcome, message=message)
        found = pb.LoraAdapter(
            name=wanted.name, path=wanted.path, digest=adapter.digest, rank=adapter.rank
        )
        return pb.LoraResult(outcome=pb.LORA_OUTCOME_DONE, adapter=found)

    def _unstage(self, name: str) -> None:
        if self._staged and self._staged.adapter.name == name:
            self._staged = None
