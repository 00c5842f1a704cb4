import pytest

from stepring.v1 import executor_pb2 as pb
from tests.daemon import run_daemon
from tests.executor.support import FAULTY


@pytest.fixture(scope="package")
def _trio(tiny_llama, tmp_path_factory):
    release = tmp_path_factory.mktemp("trio") / "release"
    options = {"release": str(release), "collective": True}
    settings = {"tp": 3, "step_timeout": 2, "fault_grace": 2, "max_recoveries": 1000}
    with run_daemon(tiny_llama, backend=FAULTY, backend_options=options, **settings) as daemon:
        yield daemon


@pytest.fixture
def trio(_trio):
    """Three ranks that meet in a real collective at each step. It recovers between tests."""
    _trio.wait_ready()
    with _trio.client.open() as stream:
        stream.run(pb.Step(dummy=True))  # ends any backing off
    return _trio
