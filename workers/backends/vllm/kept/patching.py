"""Where stepring reaches into vLLM's loading of a model."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

_UNSET = object()


@contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    before = vars(owner).get(name, _UNSET)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _UNSET:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def around_processing(
    context: Callable[[nn.Module], AbstractContextManager[object]],
) -> AbstractContextManager[None]:
    """For each module whose weights vLLM repacks or quantizes after the load, or might."""
    from vllm.model_executor.model_loader import base_loader  # see VllmWorker

    # vllm-ascend puts a function of its own in the place of this one.
    home = sys.modules[base_loader.process_weights_after_loading.__module__]
    return replaced(home, "device_loading_context", lambda module, _: context(module))
