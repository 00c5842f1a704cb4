"""All models that vLLM's worker loads: the first is the one served, and any other drafts."""

import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from workers.backends.vllm import missing_tensors, weights
from workers.backends.vllm.kept import cpu_linear, update
from workers.backends.vllm.kept.model import KeptModel
from workers.backends.vllm.kept.outline import Outline
from workers.backends.vllm.kept.patching import replaced
from workers.backends.vllm.kept.storages import Storages
from workers.errors import ConfigError, WorkerError
from workers.kept import KeptMemory, checkpoint
from workers.platform.memory import release_freed


class VllmWeights:
    def __init__(self, memory: KeptMemory, config: VllmConfig, outline: Outline) -> None:
        self._memory, self._kept = memory, memory.weights
        self._config, self._outline = config, outline
        self._served: KeptModel | None = None
        self._count = 0
        # Of the version that is not in place, while an update is unsettled.
        self._other_handlers: dict[str, Any] = {}
        self._has_cpu_kernel = (
            memory.device.type == "cpu"
            and self._kept.is_shared
            and cpu_linear.is_possible(not config.model_config.enforce_eager)
        )

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around the worker's `load_model`."""
        load_model, found = BaseModelLoader.load_model, self._kept.found

        def load(loader: Any, *arguments: Any, **options: Any) -> nn.Module:
            model = KeptModel(self._kept, f"{self._count}:", Storages(self._memory.device))
            self._served, self._count = self._served or model, self._count + 1
            build = partial(load_model, loader, *arguments, **options)
            return (self._map_again if found else self._load)(model, loader, build)

        with (
            nullcontext() if found else missing_tensors.refused(self._config),
            self._kernel(has_values=not found),
            replaced(BaseModelLoader, "load_model", load),
        ):
            yield
        if not self._served:
            self._memory.give_up_weights("this load_format builds the model in its own way")

    def check(self, model_dir: Path) -> None:
        obstacle = self._served.obstacle if self._served else ""
        if not (self._served and (running := self._outline.forms())):
            obstacle = "they were not loaded from safetensors files"
        if obstacle := obstacle or self._memory.obstacle:
            raise ConfigError(f"the weights cannot be replaced in place, since {obstacle}")
        if not (files := weights.files(model_dir)):
            raise ConfigError(f"{model_dir} has no safetensors files")
        checkpoint.check_fit(running, checkpoint.forms(checkpoint.open_tensors(files)), model_dir)

    def update(self, model_dir: Path, version: int) -> None:
        self.check(model_dir)
        served = self._served
        assert served
        served.lend_bytes()
        self.settle(self._kept.version)
        with self._kept.replacing(version), self._kernel(has_values=True):
            self._other_handlers = update.overwrite(served, self._config, model_dir)
        self._switch()
        gc.collect()  # the second model
        release_freed()

    def settle(self, version: int) -> None:
        before = self._kept.version
        self._kept.settle(version)
        if version != before:
            self._switch()
        self._other_handlers = {}

    def _switch(self) -> None:
        """Brings what lies outside the kept bytes to their version."""
        assert self._served
        self._served.refresh_copies()
        for path, other in self._other_handlers.items():
            ours = self._served.handlers[path]
            address, scales = int(ours.handler_tensor), getattr(ours, "scales", None)
            ours.handler_tensor.copy_(other.handler_tensor)
            other.handler_tensor.fill_(address)
            ours.scales, other.scales = getattr(other, "scales", None), scales

    def _load(self, model: KeptModel, loader: Any, build: Any) -> nn.Module:
        built = model.load(loader, build)
        if obstacle := model.obstacle or (model.handlers and "oneDNN holds them"):
            self._memory.give_up_weights(str(obstacle))
        if self._kept.is_shared:
            model.move()
        return built

    def _map_again(self, model: KeptModel, loader: Any, build: Any) -> nn.Module:
        try:
            return model.map_again(loader, build)
        except Exception as error:
            why = f"the model could not be built around them ({type(error).__name__}: {error})"
            self._memory.give_up_weights(why)
            raise WorkerError(f"the weights must be loaded again: {why}") from error

    def _kernel(self, *, has_values: bool) -> AbstractContextManager[None]:
        if not self._has_cpu_kernel:
            return nullcontext()
        return cpu_linear.in_use(self._kept.notes.setdefault("packed", {}), has_values=has_values)
