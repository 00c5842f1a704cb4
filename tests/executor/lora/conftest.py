import pytest

from tests.checkpoints import tiny_checkpoint
from tests.executor.lora.support import KINDS, make_adapter
from tests.reference import Reference

SMALL = {"kv_blocks": 24, "block_size": 32, "max_model_len": 256, "max_lora_rank": 16}


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """With biases, and with heads and an MLP that two ranks cannot share evenly."""
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 101}
    return tiny_checkpoint(tmp_path_factory.mktemp("qwen2"), "qwen2", hidden_size=96, **sizes)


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
