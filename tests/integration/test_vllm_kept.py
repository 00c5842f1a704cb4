"""vLLM's own models around kept weights, and under an update. In process, on the CPU."""

from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.model_loader import get_model

from stepring._shared.kept_names import NOT_KEPT
from stepring.v1.worker_pb2 import Spec
from tests.checkpoints import tiny_checkpoint
from tests.integration.test_vllm_weights import GPTQ, configured, quantized  # noqa: F401
from tests.workers.kept.support import changed, retrain, spoil_the_last_layer
from workers.backends.vllm import weights
from workers.backends.vllm.kept.outline import Outline
from workers.backends.vllm.kept.storages import LARGE_BYTES
from workers.backends.vllm.kept.taints import Taints
from workers.backends.vllm.kept.walk import Walk
from workers.backends.vllm.kept.weights import VllmWeights
from workers.errors import ConfigError, WorkerError
from workers.kept import KeptMemory
from workers.store import Store


@pytest.fixture
def worker(configured):  # noqa: F811
    @contextmanager
    def start(folder, store=None, keep_memory=True, **options):
        with configured(folder, **options) as config:
            memory = KeptMemory(
                Spec(keep_memory=keep_memory), store or Store(), torch.device("cpu")
            )
            kept = VllmWeights(memory, config, Outline.of(folder, weights.files(folder)))
            with kept.loading():
                model = get_model(vllm_config=config)
            memory.weights.seal()
            yield kept, model

    return start


def contents(model):
    return {path: tensor.clone() for path, tensor in Walk(model).tensors.items()}


def assert_same(model, expected):
    found = contents(model)
    assert found.keys() == expected.keys()
    for path, tensor in found.items():
        as_bytes = (each.flatten().view(torch.uint8) for each in (tensor, expected[path]))
        assert torch.equal(*as_bytes), path


def product(model):
    return model.model.layers[1].mlp.gate_up_proj(torch.linspace(-1, 1, 128)[None])[0]


def gptq(folder):
    tiny_checkpoint(folder, "llama", quantization_config=GPTQ, intermediate_size=1024)
    tensors = dict(quantized(load_file(folder / "model.safetensors")))
    for name, tensor in tensors.items():
        if name.endswith(("qweight", "scales")):
            tensor.random_(1, 1000, generator=torch.Generator().manual_seed(len(name)))
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda folder: tiny_checkpoint(folder, "qwen2", tie_word_embeddings=True), "float32"),
        (lambda folder: tiny_checkpoint(folder, "mixtral"), "bfloat16"),
        (gptq, "bfloat16"),
    ],
    ids=["tied", "experts", "quantized"],
)
def test_every_tensor_is_found_again_and_updated(worker, tmp_path, make, dtype):
    folder, store = make(tmp_path / "old"), Store()
    new = changed(folder, tmp_path / "new", retrain)
    with worker(new, dtype=dtype) as (_, model):
        updated = contents(model)
    with worker(folder, store, dtype=dtype) as (_, model):
        original = contents(model)
    assert store.read(NOT_KEPT) is None
    with worker(new, store, dtype=dtype) as (kept, model):  # whose files it must not read
        assert_same(model, original)
        addresses = [each.data_ptr() for each in Walk(model).tensors.values()]
        for version, settled, expected in (1, 0, original), (2, 2, updated):
            kept.update(new, version)
            assert_same(model, updated)
            kept.settle(settled)
            assert_same(model, expected)
        assert addresses == [each.data_ptr() for each in Walk(model).tensors.values()]


@pytest.mark.parametrize("keep_memory", [True, False], ids=["our kernel", "oneDNN"])
def test_products_follow_an_update_and_its_way_back(worker, tiny_llama, tmp_path, keep_memory):
    def expected(folder):
        tensors, name = load_file(folder / "model.safetensors"), "model.layers.1.mlp.{}_proj.weight"
        matrix = torch.cat([tensors[name.format(each)] for each in ("gate", "up")])
        return pytest.approx((matrix @ torch.linspace(-1, 1, 128)).tolist(), abs=1e-4)

    new = changed(tiny_llama, tmp_path / "new", retrain)
    bad = changed(tiny_llama, tmp_path / "bad", spoil_the_last_layer)
    with worker(tiny_llama, keep_memory=keep_memory) as (kept, model):
        assert bool(Walk(model).handlers) != keep_memory
        with pytest.raises(ConfigError, match=r"o_proj\.weight in .* holds NaN"):
            kept.update(bad, 1)
        assert product(model)[0].tolist() == expected(tiny_llama)
        for version, settled, folder in (2, 0, tiny_llama), (3, 3, new):
            kept.update(new, version)
            assert product(model)[0].tolist() == expected(new)
            kept.settle(settled)
            assert product(model)[0].tolist() == expected(folder)


@pytest.fixture
def after_processing(monkeypatch):
    """Stands for a quantization method that does something of its own to each linear layer."""
    process = UnquantizedLinearMethod.process_weights_after_loading

    def install(then):
        def process_and_then(method, layer):
            process(method, layer)
            then(layer)

        monkeypatch.setattr(
            UnquantizedLinearMethod, "process_weights_after_loading", process_and_then
        )

    return install


def test_a_replacement_and_an_update_hold_one_layer_at_a_time(worker, tiny_llama, after_processing):
    def note(layer):
        layers.append(layer)
        storages = (each.untyped_storage() for one in layers for each in Walk(one).tensors.values())
        own = [each for each in storages if each.resizable() and each.nbytes() >= LARGE_BYTES]
        held.append(len(own))

    with worker(tiny_llama, store := Store()):
        layers, held = [], []
        after_processing(note)
    with worker(tiny_llama, store) as (kept, _):
        layers.clear()
        kept.update(tiny_llama, 1)
    assert held == [1] * 16


def test_a_tensor_outside_the_model_is_a_reason_to_keep_no_weights(
    worker, tiny_llama, after_processing
):
    elsewhere = {}
    after_processing(lambda layer: elsewhere.update({id(layer): torch.ones(LARGE_BYTES)}))
    with worker(tiny_llama, store := Store()) as (kept, _):
        assert b"outside the model" in store.read(NOT_KEPT)
        assert not store.names("weights/")
        with pytest.raises(ConfigError, match="cannot be replaced in place"):
            kept.check(tiny_llama)


def test_a_build_that_differs_leaves_the_next_worker_to_the_files(
    worker, tiny_llama, after_processing
):
    after_processing(lambda layer: setattr(layer, "scale", 1.0))
    with worker(tiny_llama, store := Store()) as (kept, model):
        expected = product(model)
        after_processing(lambda layer: setattr(layer, "scale", 2.0))
        with pytest.raises(ConfigError, match=r"scale is 2\.0 and was 1\.0"):
            kept.update(tiny_llama, 1)
    with pytest.raises(WorkerError, match="must be loaded again"), worker(tiny_llama, store):
        pass
    with worker(tiny_llama, store) as (_, model):
        assert torch.allclose(product(model), expected, atol=1e-4)
        assert b"could not be built around them" in store.read(NOT_KEPT)


def test_the_next_worker_scrubs_what_was_tainted_or_still_in_doubt():
    taints = Taints(store := Store(), 16)
    for block in range(8):
        taints.begin_pass([block])
    taints.note_write([12])
    taints.add([1, 2])
    taints.remove(2)
    assert Taints(store, 16).ids == {1, 5, 6, 7, 12}
