from functools import cache

import pytest

from tests.checkpoints import smollm2, tiny_checkpoint
from tests.reference import Reference

LIKE_SMOLLM2 = {
    "hidden_size": 576,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
    "tie_word_embeddings": True,
}


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """From a family's name to its folder and its reference."""

    @cache
    def model(name):
        if name == "smollm2":
            folder = smollm2()
        elif name == "nine_heads":
            folder = tiny_checkpoint(tmp_path_factory.mktemp(name), "llama", **LIKE_SMOLLM2)
        else:
            folder = tiny_checkpoint(tmp_path_factory.mktemp(name), name)
        return folder, Reference(folder)

    return model
