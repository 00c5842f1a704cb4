"""Builds the double of libascendcl, and has this process and its children find it by that name."""

import ctypes
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

NAME = "libascendcl.so"


def install():
    source, folder = Path(__file__).with_name("libascendcl.c"), Path(sys.prefix, "double")
    library = folder / NAME
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        folder.mkdir(exist_ok=True)
        torch_npu = metadata.distribution("torch-npu").locate_file("torch_npu")
        headers, built = f"-I{torch_npu}/include/third_party/acl/inc", folder / str(os.getpid())
        flags = ["-shared", "-fPIC", f"-Wl,-soname,{NAME}", headers, "-o", built]
        subprocess.run(["cc", *flags, source], check=True, timeout=60)
        built.replace(library)
    ctypes.CDLL(str(library))
    os.environ["LD_LIBRARY_PATH"] = str(folder)
