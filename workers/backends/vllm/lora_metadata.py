"""Works out on the host which adapter each token of a pass has.

Whenever the batch changes, vLLM does that on the device and reads counts back, so the host would
wait for the pass before. Here vLLM's own code runs on a copy in host memory, which is then sent up.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from workers.platform.tensors import to_device

_KERNEL_METADATA = ("token_mapping_meta", "prompt_mapping_meta")  # only on cuda


class HostMetadata:
    """Takes the place of a punica wrapper's `update_metadata`."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._tensors: list[tuple[Tensor, Tensor]] = []  # on the host, and on the device
        self._mirror = self._on_host(wrapper)
        self._mirror.device = torch.device("cpu")
        for name in vars(wrapper).keys() & _KERNEL_METADATA:
            setattr(self._mirror, name, self._on_host(getattr(wrapper, name)))

    def __call__(self, *arguments: Any, **options: Any) -> None:
        self._mirror.update_metadata(*arguments, **options)
        for ours, theirs in self._tensors:
            theirs.copy_(to_device(ours, theirs.device))
        vars(self._wrapper).update(
            (name, value) for name, value in vars(self._mirror).items() if isinstance(value, int)
        )

    def _on_host(self, original: Any) -> Any:
        """Lists, and tensors that are on the host already, stay shared."""
        mirror = copy.copy(original)
        for name, value in vars(original).items():
            if isinstance(value, Tensor) and not value.is_cpu:
                setattr(mirror, name, ours := torch.zeros(value.shape, dtype=value.dtype))
                self._tensors.append((ours, value))
        return mirror
