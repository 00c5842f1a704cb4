"""One real model for all clients. `make test-clients` gives it a network namespace."""

import os

import psutil
import pytest

from tests.checkpoints import smollm2
from tests.daemon import run_daemon
from tests.stepring.gateway.support import NAME, run_gateway

# Before the clients are imported. None of them then tries a host that it cannot reach.
os.environ |= {"HF_DATASETS_OFFLINE": "1", "LANGSMITH_TRACING": "false", "NO_PROXY": "*"}


@pytest.fixture(scope="session")
def api():
    outside = [name for name, stats in psutil.net_if_stats().items() if stats.isup and name != "lo"]
    assert not outside, "a client could reach the network; use `make test-clients`"
    settings = {"dtype": "float32", "max_model_len": 1024, "kv_blocks": 128, "block_size": 16}
    with (
        run_daemon(smollm2(), model_name=NAME, **settings) as daemon,
        run_gateway([daemon.address]) as api,
    ):
        yield api
