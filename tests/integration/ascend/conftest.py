"""These tests need the interpreter of `make venv-ascend`, and a pytest process of their own."""

import os

import pytest

from tests.integration.ascend import emulated


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    os.environ.update(emulated.environment(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="session")
def double():
    emulated.install_double()
