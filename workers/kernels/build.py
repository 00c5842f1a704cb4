"""Describes the extension `workers.kernels._native` to cffi. setup.py builds it."""

import re
from pathlib import Path

from cffi import FFI

FOLDER = Path("workers/kernels")

ffi = FFI()
ffi.cdef(re.sub(r"(?m)^#.*$", "", (FOLDER / "kernels.h").read_text()))
ffi.set_source(
    "workers.kernels._native",
    '#include "kernels.h"',
    sources=sorted(map(str, FOLDER.glob("*.c"))),
    depends=sorted(map(str, FOLDER.glob("*.h"))),
    include_dirs=[str(FOLDER)],
    extra_compile_args=["-std=gnu11", "-O3", "-fopenmp", "-fno-math-errno"],
    extra_link_args=["-fopenmp"],
    libraries=["m"],
    optional=True,  # a compiler without OpenMP leaves the work to torch
)
