"""What is part of a model's identity, and what is not."""

import asyncio
import json
import os
import random
import shutil
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from executor.config.settings import Settings
from executor.model.files import ModelChanged, ModelFiles
from executor.model.identity import parts_of
from stepring.identity import folder as folders
from stepring.identity import weights
from stepring.identity.folder import Loader, ModelFolder
from stepring.identity.parts import WEIGHTS, differences, fingerprint
from stepring.v1.executor_pb2 import Thinking
from stepring.v1.worker_pb2 import Spec
from tests.executor.model.support import described, edit_json


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture(autouse=True)
def _no_tick(monkeypatch):
    """Each reading here is by a new ModelFolder, or follows a wait."""
    monkeypatch.setattr(folders, "TICK_NS", 0)


def parts(path, backend="vllm", **options):
    folder = ModelFolder(path, Loader.of(backend, options))
    return folder.config_parts() | folder.text_parts() | folder.weight_parts(threading.Event())


def changed(before, after):
    return {key for key in before | after if before.get(key) != after.get(key)}


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset, os.SEEK_END if offset < 0 else os.SEEK_SET)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))


def test_every_bit_of_a_tensor_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "PIECE_BYTES", 16)
    monkeypatch.setattr(weights, "READ_BYTES", 6)
    tensors = {"a": np.zeros(41, np.uint8), "b": np.zeros(16, np.uint8), "c": np.zeros(0, np.uint8)}
    save_file(tensors, path := tmp_path / "model.safetensors")
    seen = {parts(tmp_path)[WEIGHTS]}
    for offset in range(-57, 0):
        flip(path, offset)
        seen.add(parts(tmp_path)[WEIGHTS])
        flip(path, offset)
    assert len(seen) == 58


def test_a_tensors_name_shape_and_type_count(tmp_path):
    one, two = np.ones(4, np.int32), np.full(4, 2, np.int32)
    seen = set()
    for tensors in (
        {"a": one, "b": two},
        {"a": two, "b": one},
        {"a": one, "c": two},
        {"a": one.reshape(2, 2), "b": two},
        {"a": one.view(np.float32), "b": two},
        {"a": one},
    ):
        save_file(tensors, tmp_path / "model.safetensors")
        seen.add(parts(tmp_path)[WEIGHTS])
    assert len(seen) == 6


def test_sharding_formatting_and_provenance_do_not_count(folder, tiny_llama):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for file in {*files.values(), "not in the index.safetensors"}:
        own = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        save_file(own or {"other": np.ones(1)}, folder / file, metadata={"made": "elsewhere"})
    edit_json(
        folder / "config.json", transformers_version="9", _name_or_path="x", hidden_size=128.0
    )
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer, sort_keys=True, indent=7))
    for name in "README.md", "merges.txt", "modeling.py", "pytorch_model.bin", "._x.safetensors":
        (folder / name).write_text("unread")
    assert parts(folder) == parts(folder, "torch") == parts(tiny_llama)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pytorch_model.bin", {}),
        ("any.pt", {}),
        ("any.safetensors", {}),
        ("consolidated.safetensors", {"load_format": "mistral"}),
        ("model-rank-0-part-0.safetensors", {"load_format": "sharded_state"}),
        ("vllm/model.tensors", {"load_format": "tensorizer"}),
    ],
)
def test_weights_count_in_each_of_vllms_formats(tmp_path, name, options):
    (tmp_path / "vllm").mkdir()
    (tmp_path / name).write_bytes(random.Random(0).randbytes(50_000))
    before = parts(tmp_path, **options)
    flip(tmp_path / name, 31_234)
    assert changed(before, parts(tmp_path, **options)) == {WEIGHTS}


def test_the_files_that_count_are_those_of_the_backend(folder):
    before = parts(folder)
    save_file({"a": np.ones(1)}, folder / "consolidated.safetensors")
    assert parts(folder, "torch") == before != parts(folder)


@pytest.mark.parametrize(
    ("name", "content", "part"),
    [
        ("config.json", {"rope_theta": 5e5}, "the model's rope_theta"),
        ("config.json", {"text_config": {"model_type": "a"}}, "the model's text_config"),
        ("generation_config.json", {"top_k": 5}, "the generation config's top_k"),
        ("hf_quant_config.json", {"algo": "FP8"}, "the model's hf_quant_config.json"),
        ("tokenizer.json", {"normalizer": {"type": "NFC"}}, "the tokenizer's tokenizer.json"),
        ("tokenizer_config.json", {"eos_token": "a"}, "the tokenizer's tokenizer_config.json"),
        ("chat_template.jinja", {}, "the tokenizer's chat_template.jinja"),
        ("modeling.py", {}, "the model's modeling.py"),
    ],
)
def test_a_change_of_a_small_file_is_named(folder, name, content, part):
    before = parts(folder, trust_remote_code=True)
    edit_json(folder / name, **content)
    after = parts(folder, trust_remote_code=True)
    assert changed(before, after) == {part}
    assert fingerprint(before) != fingerprint(after)
    assert differences(before, "a", after, "b").startswith(f"{part} is ")


def test_long_values_differ_in_what_is_shown(folder):
    seen = []
    for last in "full", "sliding":
        edit_json(folder / "config.json", layer_types=["full"] * 99 + [last])
        seen.append(parts(folder)["the model's layer_types"])
    assert seen[0][:80] != seen[1][:80]


def settings_parts(options=(), dtype="float32", max_model_len=512, **model):
    spec = Spec(dtype=dtype, max_model_len=max_model_len, backend_options=json.dumps(dict(options)))
    return parts_of(described(**model), spec, Loader.of("vllm", dict(options)))


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "bfloat16"},
        {"eos_token_ids": (7,)},
        {"thinking": Thinking(start_token_id=1, stop_token_id=2, early_stop_token_ids=[2])},
        {"options": {"quantization": "fp8"}},
        {"options": {"kv_cache_dtype": "fp8"}},
        {"options": {"hf_overrides": {"rope_theta": 1}}},
        {"options": {"disable_sliding_window": True}},
        {"options": {"load_format": "dummy"}},
        {"options": {"additional_config": {"enable_sparse_li_c8": True}}},
        {"options": {"an_option_of_a_later_vllm": 1}},
    ],
    ids=str,
)
def test_settings_that_count(change):
    assert settings_parts(**change) != settings_parts()


def test_settings_that_do_not_count_and_a_secret_is_not_shown():
    options = {
        "enforce_eager": True,
        "compilation_config": {"cudagraph_mode": "PIECEWISE"},
        "additional_config": {"enable_cpu_binding": True},
        "cpu_offload_gb": 3,
        "load_format": "safetensors",
        "kv_cache_dtype": "auto",
        "hf_overrides": {},
        "hf_token": "secret",
        "seed": 3,
    }
    assert settings_parts(options, max_model_len=99) == settings_parts()


def test_settings_that_count_only_for_some_models():
    long_rope = {"config": {"rope_scaling": {"long_factor": [1]}}}
    assert settings_parts(max_model_len=99, **long_rope) != settings_parts(**long_rope)
    dummy = {"load_format": "dummy"}
    assert settings_parts(dummy | {"seed": 1}) != settings_parts(dummy)


def watching(folder, test, before_open=lambda: None):
    async def run():
        files = ModelFiles(Settings(model=str(folder)))
        await files.read_ahead()
        before_open()
        files.open(described(folder), Spec(backend="torch"))
        await files.identify()
        await test(files)

    asyncio.run(run())


def test_weights_are_read_once_and_again_only_when_touched(folder, monkeypatch):
    path, read, hash_files = folder / "model.safetensors", [], folders.hash_files
    monkeypatch.setattr(folders, "hash_files", lambda f, c: read.extend(f) or hash_files(f, c))
    monkeypatch.setattr(folders, "TICK_NS", 20_000_000)

    async def test(files):
        stamp = await files.before_load()
        assert (await files.verify(), read) == (stamp, [path])

        times = path.stat()
        flip(path, -1)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        for _ in range(2):
            with pytest.raises(ModelChanged, match=r"the weights' hash is .* on disk"):
                await files.before_load()
        assert len(read) == 2

        flip(path, -1)
        assert await files.verify() != stamp
        assert (len(read), files.change) == (3, "")

        (folder / "tokenizer.json").unlink()  # which no worker reads
        await files.verify()
        edit_json(folder / "config.json", rope_theta=7)
        with pytest.raises(ModelChanged, match="rope_theta is 7 on disk and unset on the workers"):
            await files.verify()
        assert len(read) == 3

    watching(folder, test)


def test_a_config_that_changes_while_it_is_resolved_ends_the_start(folder):
    with pytest.raises(ModelChanged, match="rope_theta is 7 on disk"):
        watching(folder, None, lambda: edit_json(folder / "config.json", rope_theta=7))
