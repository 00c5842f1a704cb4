from setuptools import setup

setup(cffi_modules=["shm/build.py:ffi", "workers/kernels/build.py:ffi"])
