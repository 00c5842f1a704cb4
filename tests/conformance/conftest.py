"""One suite for every backend and device, through a real daemon: see `--backend` and `--device`."""

import random
from dataclasses import dataclass

import pytest

from tests.checkpoints import smollm2, tiny_checkpoint
from tests.conformance.rounding import TOLERANCES, rounded_reference
from tests.conformance.support import KV_BLOCKS, TINY
from tests.daemon import Daemon, run_daemon
from tests.reference import Reference

MODELS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 24},
    "qwen2": {},
    "qwen3": {},
    "smollm2": None,
}


@dataclass
class Served:
    daemon: Daemon
    reference: Reference

    def __post_init__(self):
        self.info = self.daemon.client.info()
        self.block_size = self.info.kv.block_size
        self.tolerance = TOLERANCES[self.info.model.dtype]
        self.random = random.Random(0)

    def prompt(self, length):
        return [self.random.randrange(self.info.model.vocab_size) for _ in range(length)]

    def tables(self, *lengths):
        """Scattered block tables for sequences of these lengths. Block 0 is always among them."""
        counts = [-(-length // self.block_size) for length in lengths]
        blocks = [0, *self.random.sample(range(1, KV_BLOCKS), sum(counts) - 1)]
        self.random.shuffle(blocks)
        return [[blocks.pop() for _ in range(count)] for count in counts]


@pytest.fixture(scope="package", params=MODELS)
def served(request, target, tmp_path_factory):
    name = request.param
    folder = (
        smollm2()
        if name == "smollm2"
        else tiny_checkpoint(tmp_path_factory.mktemp(name), name, **TINY, **MODELS[name])
    )
    settings = {"kv_blocks": KV_BLOCKS, "swap_gib": 0.25, "max_model_len": 2048}
    with run_daemon(folder, **settings, **target) as daemon:
        yield Served(daemon, rounded_reference(folder, target["dtype"]))


@pytest.fixture(autouse=True)
def _known_differences(request, served, target):
    windowed = served.reference.model.config.model_type == "mistral"
    if windowed and (target["backend"], target["device"]) == ("vllm", "npu"):
        # It passes the whole window as pre_tokens, which does not count the token itself.
        reason = "by its source, vllm-ascend 0.23 attends to one token more than the window"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))


@pytest.fixture
def stream(served):
    with served.daemon.client.open() as stream:
        yield stream
