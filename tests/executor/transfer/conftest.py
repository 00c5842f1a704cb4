import pytest

from tests.checkpoints import tiny_checkpoint
from tests.reference import Reference


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Like SmolLM2, it has 3 KV heads, which 2 ranks split unevenly."""
    folder = tmp_path_factory.mktemp("three-heads")
    return tiny_checkpoint(
        folder, "llama", hidden_size=96, num_attention_heads=6, num_key_value_heads=3
    )


@pytest.fixture(scope="session")
def reference(model):
    return Reference(model)
