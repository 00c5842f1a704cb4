import pytest

from tests.executor.lora.support import KINDS, make_adapter, uneven_checkpoint
from tests.reference import Reference


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return uneven_checkpoint(tmp_path_factory.mktemp("qwen2"))


@pytest.fixture(scope="package")
def base(model):
    return Reference(model)


@pytest.fixture(scope="package")
def made(base, tmp_path_factory):
    return {
        name: make_adapter(base, tmp_path_factory.mktemp(name), seed, **options)
        for seed, (name, options) in enumerate(KINDS.items())
    }


@pytest.fixture(scope="package")
def references(base, made):
    return {"": base} | {name: each.reference for name, each in made.items()}
