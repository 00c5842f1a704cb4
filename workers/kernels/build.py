"""Describes the extensions in `workers.kernels` to cffi. setup.py builds them."""

import re
from pathlib import Path

from cffi import FFI

FOLDER = Path("workers/kernels")
DRAW = FOLDER / "draw.c"


def _extension(name: str, header: str, sources: set[Path], *flags: str) -> FFI:
    ffi = FFI()
    ffi.cdef(re.sub(r"(?m)^#.*$", "", (FOLDER / header).read_text()))
    ffi.set_source(
        f"workers.kernels.{name}",
        f'#include "{header}"',
        sources=sorted(map(str, sources)),
        depends=sorted(map(str, FOLDER.glob("*.h"))),
        include_dirs=[str(FOLDER)],
        extra_compile_args=["-std=gnu11", "-O3", "-fopenmp", "-fno-math-errno", *flags],
        extra_link_args=["-fopenmp"],
        libraries=["m"],
        optional=True,  # a compiler without OpenMP leaves the work to torch
    )
    return ffi


ffi = _extension("_native", "kernels.h", set(FOLDER.glob("*.c")) - {DRAW})
draw = _extension("_draw", "draw.h", {DRAW}, "-ffp-contract=off", "-fno-trapping-math")
