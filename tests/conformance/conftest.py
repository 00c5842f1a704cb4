"""One suite for every backend and device, through a real daemon: see `--backend` and `--device`."""

import random
from dataclasses import dataclass

import pytest

from tests.checkpoints import smollm2, tiny_checkpoint
from tests.daemon import Daemon, run_daemon
from tests.reference import Reference

KV_BLOCKS = 24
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
def served(request, pytestconfig, tmp_path_factory):
    name, backend = request.param, pytestconfig.getoption("backend")
    folder = (
        smollm2()
        if name == "smollm2"
        else tiny_checkpoint(
            tmp_path_factory.mktemp(name), name, max_position_embeddings=2048, **MODELS[name]
        )
    )
    with run_daemon(
        folder,
        backend=backend,
        device=pytestconfig.getoption("device"),
        dtype="float32",
        kv_blocks=KV_BLOCKS,
        swap_gib=0.25,
        max_model_len=2048,
        **({"backend_options": {"enforce_eager": True}} if backend == "vllm" else {}),
    ) as daemon:
        yield Served(daemon, Reference(folder))


@pytest.fixture
def stream(served):
    with served.daemon.client.open() as stream:
        yield stream
