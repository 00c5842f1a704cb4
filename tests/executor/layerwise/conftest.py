import pytest

from tests.checkpoints import tiny_checkpoint
from tests.executor.layerwise.pair import run_pair
from tests.executor.layerwise.support import SMALL, VOCAB_SIZE
from tests.reference import Reference


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Its layers differ in their windows, so each side must know which ones it has."""
    windows = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 3}
    folder = tmp_path_factory.mktemp("deep")
    return tiny_checkpoint(folder, "qwen3", num_hidden_layers=5, vocab_size=VOCAB_SIZE, **windows)


@pytest.fixture(scope="package")
def reference(model):
    return Reference(model)


@pytest.fixture(scope="package")
def pair(model):
    sides = {"edge": {"overlapping_steps": 3, "kv_blocks": 64}, "cloud": {"tp": 2}}
    with run_pair(model, tapped=True, first_layers=2, swap_gib=0.01, **sides, **SMALL) as pair:
        yield pair
