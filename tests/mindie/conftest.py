import pytest

from tests.mindie.support import Files


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)
