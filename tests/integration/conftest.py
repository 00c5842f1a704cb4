import gc

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing vLLM makes little garbage, and would scan its heap many times."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()
