import random
from functools import cache

import pytest

from tests.checkpoints import smollm2, tiny_checkpoint
from tests.daemon import generate
from tests.reference import Reference

SMALL = {"kv_blocks": 48, "max_model_len": 256}


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """From a family's name to its folder and its reference."""

    @cache
    def model(name):
        tiny = name != "smollm2"
        folder = tiny_checkpoint(tmp_path_factory.mktemp(name), name) if tiny else smollm2()
        return folder, Reference(folder)

    return model


def assert_gives_reference_tokens(daemon, reference, count=8, **options):
    """A ragged batch, in chunks, on every DP group."""
    numbers = random.Random(0)
    prompts = [[numbers.randrange(500) for _ in range(length)] for length in (1, 37, 5, 20, 9)]
    outputs = generate(daemon, prompts, count, max_step_tokens=24, **options)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output) == count
        reference.assert_greedy(prompt, output)
