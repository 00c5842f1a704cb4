"""Describes the extension `shm._ring` to cffi. setup.py builds it."""

import re
from pathlib import Path

from cffi import FFI

ffi = FFI()
# cffi has no preprocessor, and ring.h needs none beyond its guard and includes.
ffi.cdef(re.sub(r"(?m)^#.*$", "", Path(__file__).with_name("ring.h").read_text()))
ffi.set_source(
    "shm._ring",
    '#include "ring.h"',
    sources=["shm/ring.c"],
    depends=["shm/ring.h"],
    include_dirs=["shm"],
    extra_compile_args=["-std=c11", "-O2"],
)
