from setuptools import Extension, setup

PORT = Extension(
    "shm._port",
    sources=["shm/port.c", "shm/ring.c"],
    depends=["shm/ring.h"],
    extra_compile_args=["-std=c11", "-O2"],
    py_limited_api=True,
)

setup(
    cffi_modules=[
        "shm/build.py:ffi",
        "workers/kernels/build.py:ffi",
        "workers/kernels/build.py:draw",
    ],
    ext_modules=[PORT],
)
