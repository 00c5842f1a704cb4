"""Keeps the adapters that vLLM's requests name in the daemon's slots.

vLLM expects its workers to load an adapter on demand, and to drop the one that was used longest
ago: its server never tells them of an unload. The daemon's other adapters are left alone.
"""

import hashlib
import secrets
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import grpc
from vllm.lora.request import LoRARequest

from stepring.client import Client
from stepring.errors import StepringError
from stepring.timeouts import RETRY_SECONDS
from stepring.v1 import executor_pb2 as pb
from stepring.v1 import lora_pb2
from stepring.vllm.request_state import RequestState
from stepring.vllm.scheduler_state import salt_prefix

PREFIX = "vllm:"
FILES = ("adapter_config.json", "adapter_model.safetensors")


class _Source(NamedTuple):
    given: tuple[str, str]  # vLLM's name and path
    name: str  # on the daemon
    path: str


class Adapters:
    """Calls raise a StepringError if an adapter cannot be loaded."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._known: dict[int, _Source] = {}  # by vLLM's id
        self._pinned: set[int] = set()
        self._sources: dict[RequestState, _Source] = {}
        self._digests: dict[str, str] = {}  # of those that are loaded, the latest used last
        self._full_until = 0.0

    @property
    def is_used(self) -> bool:
        return bool(self._sources)

    def add(self, lora: LoRARequest) -> None:
        """If every slot is in use, it is read only when its first request is due."""
        source = _source_of(lora)
        self._load(source, {each.name for each in self._sources.values()})
        self._known[lora.lora_int_id] = source

    def remove(self, lora_id: int) -> bool:
        """Requests that have it go on, and then it stays until its slot is needed."""
        self._pinned.discard(lora_id)
        if (source := self._known.pop(lora_id, None)) and source not in self._sources.values():
            self._unload(source.name)
        return source is not None

    def pin(self, lora_id: int) -> bool:
        if lora_id in self._known:
            self._pinned.add(lora_id)
        return lora_id in self._known

    def ids(self) -> set[int]:
        return set(self._known)

    def enter(self, req_state: RequestState) -> None:
        """The request keeps this version, even if another is loaded in its place."""
        lora = req_state.request.lora_request
        source = self._known.get(lora.lora_int_id)
        if not source or lora.load_inplace or source.given != (lora.lora_name, lora.lora_path):
            source = self._known[lora.lora_int_id] = _source_of(lora)
        self._sources[req_state] = source

    def drop(self, req_state: RequestState) -> None:
        self._sources.pop(req_state, None)

    def forget(self, req_state: RequestState | None = None) -> None:
        """The daemon may have lost this request's adapter, or all."""
        if req_state is None:
            self._digests.clear()
        else:
            self._digests.pop(self._sources[req_state].name, None)

    def bind(self, req_state: RequestState, needed: Collection[str]) -> bool:
        """Gives a waiting request its adapter, unless the slots are full of `needed` ones."""
        source = self._sources[req_state]
        if not (digest := self._load(source, needed)):
            return False
        if not req_state.adapter or req_state.adapter.digest != digest:
            if req_state.has_begun:
                why = f"the files of the adapter {source.given[0]!r} changed while it was running"
                raise StepringError(grpc.StatusCode.ABORTED, why)
            req_state.adapter = pb.Adapter(name=source.name, digest=digest)
            salt_prefix(req_state.request, digest)  # vLLM's own keys have only the name
        return True

    def _load(self, source: _Source, needed: Collection[str]) -> str:
        """Gives its digest, or nothing if it has to wait for a slot."""
        if digest := self._digests.pop(source.name, None) or self._find_slot(source, needed):
            self._digests[source.name] = digest
        return digest

    def _find_slot(self, source: _Source, needed: Collection[str]) -> str:
        if time.monotonic() < self._full_until:
            return ""
        there = self._client.list_loras()
        digests = {each.name: each.digest for each in there.adapters}
        if source.name in digests:  # by an earlier vLLM, or that of another DP group
            return digests[source.name]

        pinned = {self._known[lora_id].name for lora_id in self._pinned}
        ours = [name for name in digests if name.startswith(PREFIX) and name not in pinned]
        if ours and len(digests) >= there.max_loras:
            last_used = {name: index for index, name in enumerate(self._digests)}
            ours.sort(key=lambda name: last_used.get(name, -1))
            if not any(self._unload(name) for name in ours if name not in needed):
                return self._try_later()

        result = self._client.load_lora(source.name, source.path)
        if result.outcome == lora_pb2.LORA_OUTCOME_DONE:
            return result.adapter.digest
        # Another DP group's vLLM may have come between.
        if result.outcome == lora_pb2.LORA_OUTCOME_DUPLICATE_NAME or (
            result.outcome == lora_pb2.LORA_OUTCOME_SLOTS_FULL and len(digests) < there.max_loras
        ):
            return self._try_later()
        raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, result.message, "adapter")

    def _try_later(self) -> str:
        self._full_until = time.monotonic() + RETRY_SECONDS
        return ""

    def _unload(self, name: str) -> bool:
        if is_done := self._client.unload_lora(name).outcome == lora_pb2.LORA_OUTCOME_DONE:
            self._digests.pop(name, None)
        return is_done


def _source_of(lora: LoRARequest) -> _Source:
    """Its name on the daemon changes with its files, so no one takes an old version for it."""
    from vllm.lora.utils import get_adapter_absolute_path  # slow, as it imports vLLM's layers

    try:
        path = get_adapter_absolute_path(lora.lora_path)
    except Exception as error:  # whatever a hub's client raises
        why = f"cannot find the adapter {lora.lora_path!r}: {error}"
        raise StepringError(grpc.StatusCode.INVALID_ARGUMENT, why, "adapter") from None
    try:
        stats = [Path(path, name).stat() for name in FILES]
        version = repr([(each.st_ino, each.st_size, each.st_ctime_ns) for each in stats])
    except (OSError, ValueError):  # they may be on the daemon's machine alone
        version = secrets.token_hex()
    stamp = hashlib.sha256(repr((path, version)).encode()).hexdigest()[:16]
    label = "".join(filter(str.isprintable, lora.lora_name))[:150]
    return _Source((lora.lora_name, lora.lora_path), f"{PREFIX}{label}@{stamp}", path)
