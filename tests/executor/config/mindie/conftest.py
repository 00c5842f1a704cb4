import pytest

from tests.executor.config.mindie.support import Files


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)
