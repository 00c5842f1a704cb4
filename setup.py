from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

PUBLIC_PROTOS = ("executor", "transfer", "lora", "profile")
PORT = Extension(
    "shm._port",
    sources=["shm/port.c", "shm/ring.c"],
    depends=["shm/ring.h"],
    extra_compile_args=["-std=c11", "-O2"],
    py_limited_api=True,
)


class BuildWithProtos(build_py):
    """Puts the public protos beside their stubs, for schedulers in other languages."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            for name in PUBLIC_PROTOS:
                path = f"stepring/v1/{name}.proto"
                self.copy_file(f"proto/{path}", str(Path(self.build_lib, path)))


setup(
    cmdclass={"build_py": BuildWithProtos},
    cffi_modules=[
        "shm/build.py:ffi",
        "workers/kernels/build.py:ffi",
        "workers/kernels/build.py:draw",
    ],
    ext_modules=[PORT],
)
