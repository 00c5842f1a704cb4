from functools import cache

import pytest

from tests.checkpoints import smollm2, tiny_checkpoint
from tests.reference import Reference


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """From a family's name to its folder and its reference."""

    @cache
    def model(name):
        tiny = name != "smollm2"
        folder = tiny_checkpoint(tmp_path_factory.mktemp(name), name) if tiny else smollm2()
        return folder, Reference(folder)

    return model
