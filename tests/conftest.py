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

from tests import groups, queued, zygote
from tests.checkpoints import tiny_checkpoint
from tests.near_ties import near_ties

pytest.register_assert_rewrite(
    "tests.conformance", "tests.executor", "tests.overflow", "tests.stepring"
)


def pytest_addoption(parser):
    parser.addoption("--backend", default="torch", help="for tests/conformance: torch or vllm")
    parser.addoption("--device", default="cpu", help="for tests/conformance: cpu, cuda or npu")
    parser.addoption(
        "--queued", action="store_true", help="for tests/conformance: cuda, on the double"
    )
    parser.addoption(
        "--overlap", action="store_true", help="for tests/conformance: also on the cpu"
    )
    parser.addoption("--pp", type=int, help="for tests/conformance: pipeline stages, on vllm")
    parser.addoption(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        help="for tests/conformance: by default float32 on the cpu, and float16 elsewhere",
    )


def pytest_configure(config):
    sys.dont_write_bytecode = False
    zygote.share()
    if config.getoption("queued"):
        config.option.device = "cuda"
        os.environ["PYTHONPATH"] = queued.search_path()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # imports make little garbage, and would scan their heap many times
    try:
        return (yield)
    finally:
        # A full collection over torch's objects stalls this process's schedulers for up to 0.7 s.
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("loadgroup", False):
        groups.assign(items)


def pytest_sessionfinish(session):
    # Under xdist, each process hands its near-ties to the one that prints the summary.
    getattr(session.config, "workeroutput", {})["near_ties"] = near_ties


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    near_ties.extend(getattr(node, "workeroutput", {}).get("near_ties", ()))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        f"tokens that left the reference's best within rounding: {len(near_ties)}"
    )


@pytest.fixture(scope="session")
def target(pytestconfig):
    """The settings that the command line chose."""
    backend, device, dtype = map(pytestconfig.getoption, ("backend", "device", "dtype"))
    # Ascend's attention kernels take no float32, and float16 rounds less than bfloat16.
    dtype = dtype or ("float32" if device == "cpu" else "float16")
    options = {"backend_options": {"enforce_eager": True}} if backend == "vllm" else {}
    if pytestconfig.getoption("overlap"):
        options["overlap"] = True
    if stages := pytestconfig.getoption("pp"):
        options["pp"] = stages
    if pytestconfig.getoption("queued"):
        options["max_step_sequences"] = 8  # the double is slow to warm up a graph of each size
    return {"backend": backend, "device": device, "dtype": dtype, **options}


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama")
