import gc
import os
import sys

import pytest

# As in a worker: an installed torch_npu must not stop the reference from running on the cpu.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
# The models are small, and OpenMP threads that spin for each other crawl on a busy machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Or each process that the tests start compiles all that it imports, which may be the whole of vLLM.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

from tests import queued, reference
from tests.checkpoints import tiny_checkpoint


def pytest_addoption(parser):
    parser.addoption("--backend", default="torch", help="for tests/conformance: torch or vllm")
    parser.addoption("--device", default="cpu", help="for tests/conformance: cpu, cuda or npu")
    parser.addoption(
        "--queued", action="store_true", help="for tests/conformance: cuda, on the double"
    )
    parser.addoption(
        "--overlap", action="store_true", help="for tests/conformance: also on the cpu"
    )
    parser.addoption(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="for tests/conformance: by default float32 on the cpu, and float16 elsewhere",
    )


def pytest_configure(config):
    sys.dont_write_bytecode = False
    if config.getoption("queued"):
        config.option.device = "cuda"
        os.environ["PYTHONPATH"] = queued.search_path()


def pytest_collection_finish():
    # A full collection over torch's objects stalls the schedulers in this process for up to 0.7 s.
    gc.freeze()


def pytest_sessionfinish(session):
    # Under xdist, each process hands its near-ties to the one that prints the summary.
    getattr(session.config, "workeroutput", {})["near_ties"] = reference.near_ties


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    reference.near_ties.extend(getattr(node, "workeroutput", {}).get("near_ties", ()))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        f"tokens that left the reference's best within rounding: {len(reference.near_ties)}"
    )


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama")
