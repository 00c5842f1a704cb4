import http.client
from dataclasses import dataclass

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.daemon import run_nodes
from tests.executor.conftest import FAULTY

STEP_SECONDS = 0.01


@dataclass
class Scrape:
    text: str

    def __post_init__(self):
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The value of the one sample that has these labels."""
        wanted = {key: str(value) for key, value in labels.items()}.items()
        [value] = [
            each.value
            for each in self.samples
            if each.name == f"stepring_{name}" and wanted <= each.labels.items()
        ]
        return value


def metrics_address(daemon):
    return daemon.logged("serving metrics")[-1]["address"]


def get(address, path="/metrics", method="GET", tls=None):
    connection = (
        http.client.HTTPSConnection(address, timeout=10, context=tls)
        if tls
        else http.client.HTTPConnection(address, timeout=10)
    )
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def scrape(daemon):
    status, text = get(metrics_address(daemon))
    assert status == 200
    return Scrape(text)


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
