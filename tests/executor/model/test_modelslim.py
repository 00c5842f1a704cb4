"""The files of Ascend's quantizer, whose names are not those of transformers."""

import pytest

from stepring._shared.weight_files import are_all_there
from stepring.identity.parts import WEIGHTS
from stepring.v1.worker_pb2 import Spec
from tests.daemon import cli
from tests.executor.model.support import edit_json
from tests.executor.model.test_identity import changed, flip, parts
from tests.quantized import DESCRIPTION, SHARDS, modelslim
from tests.resolved import model_fields
from workers.backends.vllm import weights
from workers.backends.vllm.quantization import modelslim_problems
from workers.errors import ConfigError
from workers.placement import Placement


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return modelslim(tiny_llama, tmp_path / "model", "float16")


def npu_spec(folder, dtype="float16"):
    return Spec(backend="vllm", device="npu", dtype=dtype, tp=1, **model_fields(folder))


def test_the_description_and_every_shard_are_part_of_the_identity(folder):
    before = parts(folder)
    edit_json(folder / DESCRIPTION, **{"lm_head.weight": "W8A8"})
    [key] = changed(before, parts(folder))
    assert key.endswith(DESCRIPTION)
    for shard in SHARDS:
        before = parts(folder)
        flip(folder / shard, -1)
        assert changed(before, parts(folder)) == {WEIGHTS}


def test_a_missing_shard_is_named(folder):
    assert are_all_there(folder)
    (folder / SHARDS[1]).unlink()
    assert not are_all_there(folder)
    with pytest.raises(ConfigError, match=f"{SHARDS[1]} is missing"):
        weights.verify(npu_spec(folder), Placement(0, 1, 0, 1, 0))


def test_what_would_be_misread_is_refused(folder):
    assert not list(modelslim_problems(npu_spec(folder)))
    [problem] = modelslim_problems(npu_spec(folder, "bfloat16"))
    assert problem.endswith("Use --dtype float16")

    (folder / DESCRIPTION).write_bytes(b"\xef\xbb\xbf" + (folder / DESCRIPTION).read_bytes())
    with pytest.raises(ConfigError, match=f"{DESCRIPTION} cannot be read .*BOM"):
        list(modelslim_problems(npu_spec(folder)))

    (folder / DESCRIPTION).rename(folder / "quant_model_description_w8a8.json")
    [problem] = modelslim_problems(npu_spec(folder))
    assert "as ModelSlim writes it for MindIE" in problem


def test_the_torch_backend_does_not_take_it_for_a_plain_model(folder):
    checked = cli("check", "--model", folder, "--backend", "torch", "--device", "cpu")
    assert checked.returncode == 78
    assert "ModelSlim has quantized it" in checked.stderr
