import pytest

from tests.daemon import run_nodes
from tests.executor.metrics.support import STEP_SECONDS
from tests.executor.support import FAULTY


@pytest.fixture(scope="package")
def release(tmp_path_factory):
    return tmp_path_factory.mktemp("metrics") / "release"


@pytest.fixture(scope="package")
def nodes(tiny_llama, release):
    """Two DP groups of two ranks, and a node for each."""
    with run_nodes(
        tiny_llama,
        backend=FAULTY,
        backend_options={"release": str(release), "step_seconds": STEP_SECONDS},
        dp=2,
        tp=2,
        swap_gib=8 * 1024 / 2**30,
        metrics_listen="127.0.0.1:0",
        model_name='a "quoted"\\name',
    ) as nodes:
        yield nodes


@pytest.fixture
def daemon(nodes):
    return nodes[0]
