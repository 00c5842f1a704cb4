import logging
import os
from contextlib import ExitStack

import pytest

from stepring import StepStream
from tests.daemon import run_daemon
from tests.integration.vllm_plugin.support import TINY
from tests.integration.vllm_plugin_support import PRIVATE, run_engine
from tests.reference import Reference


@pytest.fixture(scope="package", autouse=True)
def _vllm_environment():
    # vLLM's cpu platform writes LD_PRELOAD and more, which later tests must not inherit.
    before = os.environ.copy()
    os.environ.update(PRIVATE, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="package")
def daemon(tiny_llama):
    with run_daemon(tiny_llama, overlap=True, **TINY) as daemon:
        yield daemon


@pytest.fixture(scope="package")
def reference(tiny_llama):
    return Reference(tiny_llama)


@pytest.fixture
def engine(tiny_llama, daemon):
    """Starts an engine on the shared daemon."""
    with ExitStack() as stack:
        yield lambda model=tiny_llama, **options: stack.enter_context(
            run_engine(model, daemon.address, **options)
        )


@pytest.fixture
def sent(monkeypatch):
    """Each message to a daemon, with the number of requests that were unanswered before it."""
    record, send = [], StepStream.send

    def recording(stream, message, *epoch):
        record.append((message, stream.in_flight))
        return send(stream, message, *epoch)

    monkeypatch.setattr(StepStream, "send", recording)
    return record


@pytest.fixture(autouse=True)
def said(caplog):
    """The plug-in survives a wrong count of KV, but none may be made."""
    logger = logging.getLogger("vllm.stepring")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
    assert not [each for each in caplog.get_records("call") if "counted on KV" in each.getMessage()]
