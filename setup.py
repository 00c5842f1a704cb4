from setuptools import setup

setup(cffi_modules=["shm/build.py:ffi"])
