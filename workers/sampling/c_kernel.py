"""The draw on a cpu, by workers/kernels/draw.c. Importing this fails if that was not built."""

import numpy as np
import torch
from torch import Tensor

from workers.kernels._draw import ffi, lib

_TYPES = {torch.float32: lib.FLOAT32, torch.float16: lib.FLOAT16, torch.bfloat16: lib.BFLOAT16}
# torch asks the processor, and lets ATEN_CPU_CAPABILITY choose less.
_HAS_AVX2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def pick(
    logits: Tensor, options: np.ndarray, table: Tensor, masks: np.ndarray | None = None
) -> Tensor:
    """It applies masks itself, since a copy of the logits would take longer than the draw."""
    tokens = np.empty(len(options), np.int64)
    lib.draw_tokens(
        ffi.from_buffer("int64_t[]", tokens),
        ffi.cast("void *", logits.data_ptr()),
        _TYPES[logits.dtype],
        *logits.shape,
        logits.stride(0),
        ffi.from_buffer("struct options[]", options),
        ffi.cast("float *", table.data_ptr()),
        ffi.NULL if masks is None else ffi.from_buffer("uint32_t[]", masks),
        _HAS_AVX2,
        torch.get_num_threads(),
    )
    return torch.from_numpy(tokens)
