from functools import partial

import pytest

from tests.daemon import run_daemon
from tests.executor.support import FAULTY, NULL


@pytest.fixture(scope="package")
def daemon(tiny_llama):
    """A real model, for the tests that leave their daemon unharmed."""
    with run_daemon(tiny_llama, kv_blocks=64, swap_gib=0.001, max_step_sequences=8) as daemon:
        yield daemon


@pytest.fixture
def release(tmp_path):
    """Touching this file lets a blocked FaultyBackend go on."""
    return tmp_path / "release"


@pytest.fixture
def faulty(tiny_llama, release):
    def start(options=(), **settings):
        options = {"release": str(release), **dict(options)}
        return run_daemon(tiny_llama, backend=FAULTY, backend_options=options, **settings)

    return start


@pytest.fixture
def null(tiny_llama):
    return partial(run_daemon, tiny_llama, backend=NULL)
