"""Which weights this node's workers load: those that it was started with, or an update's."""

import asyncio
from contextlib import suppress
from pathlib import Path

from executor.errors import ConfigError, Fault
from executor.model import weights_dir
from executor.model.files import ModelFiles
from executor.plan import Plan
from stepring.identity.folder import Loader
from stepring.identity.parts import WEIGHTS, differences
from stepring.v1.worker_pb2 import StagedWeights, Weights

WATCH_SECONDS = 1.0


class NodeWeights:
    """Its methods raise a Fault that names the cause."""

    def __init__(self, plan: Plan, first: ModelFiles) -> None:
        self.files = first  # those that a new worker would load
        self._plan = plan
        self._first = first
        self._staged = 0, first
        self._versions: dict[int, int] = {}  # of each rank's worker, unless that is 0
        self._turn = asyncio.Lock()  # the node's ranks all get each call

    @property
    def updated_hash(self) -> str:
        """Empty while it has the weights that it was started with."""
        return "" if self.files is self._first else self.files.identity[WEIGHTS]

    async def watch(self) -> None:
        """Keeps `files.change` up to date."""
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            with suppress(Fault):
                await self.files.verify()

    async def locate(self, path: str) -> tuple[Path, Path]:
        """The root, and the folder under it."""
        settings = self._plan.settings
        if not settings.weights_dir:
            raise ConfigError("this node was started without --weights-dir")
        root = await asyncio.to_thread(weights_dir.root_of, settings.weights_dir)
        loader = Loader.of(self._plan.spec.backend, settings.backend_options)
        return root, await asyncio.to_thread(weights_dir.find, root, path, loader)

    async def stage(self, wanted: Weights) -> StagedWeights:
        async with self._turn:
            version, files = self._staged
            if version != wanted.version:
                files = await self._examine(wanted.path)
                self._staged = wanted.version, files
            elif await files.stamp() != files.first_stamp:
                raise Fault(f"the files in {files.path} were touched during the update")
        found = files.identity[WEIGHTS]
        if wanted.hash not in ("", found):
            self._staged = 0, self._first  # they may be put right
            raise Fault(f"{WEIGHTS} is {found} in {files.path}, and {wanted.hash} on the master")
        return StagedWeights(folder=str(files.path), hash=found, stamp=files.first_stamp)

    async def follow(self, wanted: Weights, rank: int) -> bool:
        """Has new workers load these. Returns whether the rank's worker had others until now."""
        spec = self._plan.spec
        has_them = not wanted.version and wanted.hash and wanted.hash == self.updated_hash
        if spec.weights_version != wanted.version and not has_them:
            if wanted.version and not self._has_staged(wanted):
                await self.stage(wanted)
            self.files = self._staged[1] if wanted.version else self._first
            spec.weights_version = wanted.version
            spec.model_dir = str(self.files.path if wanted.version else self._plan.model.folder)
        before, self._versions[rank] = self._versions.get(rank, 0), spec.weights_version
        return before != spec.weights_version

    def _has_staged(self, wanted: Weights) -> bool:
        version, files = self._staged
        return (version, files.identity.get(WEIGHTS)) == (wanted.version, wanted.hash)

    async def _examine(self, path: str) -> ModelFiles:
        _, folder = await self.locate(path)
        await self._first.identified()
        files = self._first.another(folder)
        # Before the hash, which takes long.
        self._require_same_model(await files.describe(), folder)
        await files.identify()
        self._require_same_model(files.description, folder)
        return files

    def _require_same_model(self, description: dict[str, str], folder: Path) -> None:
        if found := differences(self._first.description, "the daemon", description, "disk"):
            raise ConfigError(
                f"{folder} differs from the model in more than its weights: {found}. "
                "Give it the model's own config and tokenizer files, or restart on it"
            )
