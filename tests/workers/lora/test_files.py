"""What is made of an adapter's folder, without a daemon."""

import dataclasses
import json
import os
import random

import peft
import pytest
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from pydantic import ValidationError
from safetensors.torch import load_file, save_file

from executor.config.settings import Settings
from stepring.v1 import lora_pb2 as lora
from tests.checkpoints import tiny_checkpoint
from tests.executor.lora.support import KINDS, make_adapter, uneven_checkpoint, variant
from tests.reference import Reference
from tests.workers.backends.torch.driver import start
from workers.lora.errors import AdapterError
from workers.lora.files import CONFIG, WEIGHTS, read_adapter
from workers.lora.options import WITHOUT_EFFECT, PeftConfig

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return uneven_checkpoint(tmp_path_factory.mktemp("qwen2"))


@pytest.fixture(scope="module")
def base(model):
    return Reference(model)


@pytest.fixture(scope="module")
def wide(base, tmp_path_factory):
    return make_adapter(base, tmp_path_factory.mktemp("wide"), **KINDS["wide"])


@pytest.fixture(scope="module")
def slots(model):
    return start(model, kv_blocks=2).lora


@pytest.fixture
def read(slots):
    return lambda folder, dtype=torch.float32: read_adapter(folder, slots.modules, 16, dtype)


@pytest.fixture
def refused(read):
    def check(folder, outcome, text, **options):
        with pytest.raises(AdapterError, match=text) as caught:
            read(folder, **options)
        assert lora.LoraOutcome.Name(caught.value.outcome) == f"LORA_OUTCOME_{outcome}"

    return check


@pytest.fixture
def folder(wide, tmp_path):
    return variant(wide.folder, tmp_path / "adapter")


def edit_weights(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}
    change(tensors)
    save_file(tensors, folder / WEIGHTS)


def test_any_option_that_is_not_understood_is_refused_by_name(wide, tmp_path, refused):
    options = {field.name for field in dataclasses.fields(peft.LoraConfig)} | {"not_invented_yet"}
    others = options - {*PeftConfig.model_fields} - WITHOUT_EFFECT
    assert {"use_dora", "bias", "modules_to_save", "lora_bias", "peft_type"} < others
    for name in others:
        folder = variant(wide.folder, tmp_path, **{name: "pissa"})
        refused(folder, "UNSUPPORTED", f'sets {name} to "pissa"')


def test_it_selects_the_modules_that_peft_does(slots):
    numbers = random.Random(0)
    choices = {
        "target_modules": [
            ["q_proj", "down_proj"],
            ["proj", "mlp.up_proj", "model.layers.0.self_attn.k_proj"],
            r".*\.1\..*",
            "q_proj",
        ],
        "exclude_modules": [None, ["1.self_attn.q_proj"], ".*mlp.*", "q_proj"],
        "layers_to_transform": [None, 0, [], [1], [0, 1]],
        "layers_pattern": [None, "layers", ["h", "layers"], "h", []],
    }
    for _ in range(300):
        options = PeftConfig(**{name: numbers.choice(values) for name, values in choices.items()})
        config = peft.LoraConfig()
        vars(config).update(options.model_dump())
        for module in slots.modules:
            assert options.selects(module) == bool(check_target_module_exists(config, module))


@pytest.mark.parametrize(
    ("changes", "outcome", "text"),
    [
        ({"r": 4}, "DAMAGED", "give it rank 4"),
        ({"r": 0}, "DAMAGED", "r: .*greater"),
        ({"r": 10**400}, "RANK_TOO_HIGH", "the limit is 16"),
        ({"rank_pattern": {"up_proj": 32}}, "RANK_TOO_HIGH", "rank 32, and the limit is 16"),
        ({"lora_alpha": float("nan")}, "DAMAGED", "lora_alpha: .*finite"),
        ({"lora_alpha": 1e300}, "UNSUPPORTED", "too large"),
        ({"target_modules": None}, "DAMAGED", "target_modules"),
        ({"target_modules": "("}, "DAMAGED", "target_modules is no usable"),
        (
            {"alpha_pattern": {r"(.|..|.?.?.)*\1\1\1\d\d": 1}},
            "DAMAGED",
            "alpha_pattern .*timed out",
        ),
        ({"target_modules": ["c_attn"]}, "WRONG_MODEL", "selects no module"),
    ],
)
def test_a_bad_option(wide, tmp_path, refused, monkeypatch, changes, outcome, text):
    monkeypatch.setattr("workers.lora.options.PATTERN_SECONDS", 0.5)
    refused(variant(wide.folder, tmp_path, **changes), outcome, text)


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"{", b"\xff", b"[" * 10**5, b" " * 2**21], ids=len
)
def test_a_config_that_is_none(folder, refused, content):
    (folder / CONFIG).write_bytes(content)
    refused(folder, "DAMAGED", CONFIG)


def test_the_digest_follows_the_weights_and_the_scale_alone(wide, folder, read):
    digest = read(folder).digest
    config = json.loads((folder / CONFIG).read_text()) | {"lora_dropout": 0, "revision": "x"}
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / CONFIG).write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
        assert read(folder, torch.bfloat16).digest == digest
    assert read(variant(wide.folder, folder, use_rslora=True)).digest != digest
    assert read(variant(wide.folder, folder, exclude_modules=["q_proj"])).digest != digest
    variant(wide.folder, folder)
    edit_weights(folder, lambda tensors: tensors[f"{Q}.lora_B.weight"][-1, -1].add_(1e-6))
    assert read(folder).digest != digest


@pytest.mark.parametrize(
    ("change", "outcome", "text"),
    [
        (lambda t: t[f"{Q}.lora_A.weight"][1].fill_(torch.nan), "DAMAGED", "NaN"),
        (lambda t: t.pop(f"{Q}.lora_B.weight"), "DAMAGED", "lacks .*lora_B"),
        (lambda t: t[f"{Q}.lora_A.weight"].unsqueeze_(0), "WRONG_MODEL", "shape"),
        (lambda t: t[f"{Q}.lora_A.weight"].fill_(1e6), "UNSUPPORTED", "too large for .*float16"),
        (lambda t: t.update({n: each.int() for n, each in t.items()}), "UNSUPPORTED", "I32"),
    ],
)
def test_bad_weights(folder, refused, change, outcome, text):
    edit_weights(folder, change)
    refused(folder, outcome, text, dtype=torch.float16)


def test_weights_that_are_missing_pickled_or_no_file(folder, refused):
    (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(folder, "DAMAGED", "damaged or cut short")
    (folder / WEIGHTS).unlink()
    os.mkfifo(folder / WEIGHTS)
    refused(folder, "BAD_PATH", f"has no file {WEIGHTS}")
    (folder / "adapter_model.bin").touch()
    refused(folder, "UNSUPPORTED", "can run code")
    refused(folder / CONFIG, "BAD_PATH", "is no folder")
    refused(folder / ("x" * 300), "BAD_PATH", "too long")


@pytest.mark.parametrize(
    ("sizes", "text"),
    [
        ({"hidden_size": 64}, r"has the shape \[192, 64\], and this model's \[192, 96\]"),
        ({"num_hidden_layers": 3}, "this one has no model.layers.2"),
        ({"num_hidden_layers": 1}, "lacks .*layers.1"),
    ],
)
def test_one_made_for_another_model(tmp_path, refused, sizes, text):
    sizes = {"hidden_size": 96, "num_attention_heads": 6} | sizes
    other = Reference(tiny_checkpoint(tmp_path / "model", "qwen2", **sizes))
    refused(
        make_adapter(other, tmp_path / "a", target_modules=["q_proj"]).folder, "WRONG_MODEL", text
    )


@pytest.mark.filterwarnings("ignore:.*embedding")
@pytest.mark.parametrize("module", ["lm_head", "embed_tokens"])
def test_one_that_changes_the_vocabulary(base, tmp_path, refused, module):
    adapter = make_adapter(base, tmp_path, target_modules=["q_proj", module])
    refused(adapter.folder, "UNSUPPORTED", f"{module}.*may name only q_proj")


def test_adapters_get_only_the_memory_that_is_left(slots, folder, read, monkeypatch):
    contents = read(folder)
    size = sum(half.nbytes for delta in contents.deltas.values() for half in delta)
    monkeypatch.setattr(slots, "room", 2 * size - 1)
    slots.add(first := slots.prepare(contents))
    with pytest.raises(AdapterError, match="lower --memory-fraction"):
        slots.prepare(contents)
    slots.remove(first)
    slots.prepare(contents)


@pytest.mark.parametrize("role", ["edge", "cloud"])
def test_the_layerwise_roles_refuse_slots(role):
    with pytest.raises(ValidationError, match=f"--role {role} does not support LoRA"):
        Settings(model="m", role=role, max_loras=1)
