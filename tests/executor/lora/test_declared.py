"""Adapters that the config declares."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from executor.config.load import load_settings
from executor.errors import ConfigError
from stepring.v1.worker_pb2 import Findings, Spec
from tests.daemon import cli, run_nodes
from tests.executor.config.mindie.support import Files, load, refusal, sources_of
from tests.executor.lora.support import SMALL, assert_mixed_batch, variant
from workers.lora import checks

TWO = {"sql": "/a/sql", "v1.5": "/a/b c"}
MODULE = {"name": "sql", "path": "/a/sql"}


@pytest.mark.parametrize(
    "text",
    [
        '[lora_modules]\nsql = "/a/sql"\n"v1.5" = "/a/b c/"',
        'lora-modules = ["sql=/a/sql", "v1.5=/a/b c"]',
        'lora_modules = " sql = /a/sql, v1.5=/a/b c, "',
        f"lora_modules = '{json.dumps(TWO)}'",
    ],
)
def test_the_ways_to_write_them(text, tmp_path):
    (file := tmp_path / "a.toml").write_text(text)
    settings = load_settings({"model": "m"}, {}, str(file))
    assert (settings.lora_modules, settings.lora_slots) == (TWO, 6)
    replaced = load_settings({"model": "m"}, {"STEPRING_LORA_MODULES": "a=near"}, str(file))
    assert replaced.lora_modules == {"a": str(Path.cwd() / "near")}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"lora_modules": "/a"}, "write NAME=FOLDER"),
        ({"lora_modules": "a="}, "'a' needs a folder"),
        ({"lora_modules": "=/a"}, "is no name"),
        ({"lora_modules": '{"a": "/a", "a": "/b"}'}, "'a' has two folders"),
        ({"lora_modules": {"v1": {"5": "/a"}}}, "a name with a dot in quotes"),
        ({"lora_modules": "m=/a"}, "the model's own name"),
        ({"lora_modules": TWO, "max_loras": 1}, "there are 2, but --max-loras is 1"),
        ({"lora_modules": TWO, "role": "cloud"}, "does not support LoRA"),
    ],
)
def test_what_cannot_be_meant_is_refused(flags, cause):
    with pytest.raises(ConfigError, match=cause):
        load_settings({"model": "m"} | flags, {})


def test_mindies_keys(tmp_path):
    def config(**keys):
        content = files.sample("config.json")
        content["BackendConfig"]["ModelDeployConfig"] |= keys
        return files.write("config.json", content)

    files = Files(tmp_path)
    own = MODULE | {"baseModelName": load(config()).model_name}
    settings = load(file := config(LoraModules=[own], maxLoras=2, maxLoraRank=296))
    assert settings.lora_modules == {"sql": "/a/sql"}
    assert (settings.lora_slots, settings.max_lora_rank) == (2, 296)
    assert not [key for key in sources_of(file).files[0].unused if "Lora" in key]
    assert load(file, lora_modules="b=/b").lora_modules == {"b": "/b"}

    unset = load(config(LoraModules=[], maxLoras=0, maxLoraRank=0))
    assert (unset.lora_modules, unset.lora_slots, unset.max_lora_rank) == ({}, None, 64)
    assert load(files.flat(max_loras="3", max_lora_rank="0")).lora_slots == 3

    assert "is 'other' for" in refusal(config(LoraModules=[MODULE | {"baseModelName": "other"}]))
    assert "LoraModules[0].path" in refusal(config(LoraModules=[{"name": "sql"}]))
    assert "two folders" in refusal(config(LoraModules=[MODULE, MODULE | {"path": "/b"}]))


def test_the_check_reads_each_ones_headers(model, made, tmp_path):
    def problems(folder, max_lora_rank=16, **changes):
        config = json.dumps(json.loads((model / "config.json").read_text()) | changes)
        spec = Spec(model_config=config, max_lora_rank=max_lora_rank)
        spec.lora_modules["a"] = str(folder)
        checks.check(findings := Findings(spec=spec))
        return "".join(findings.problems)

    assert [problems(each.folder) for each in made.values()] == ["", "", ""]
    wide = made["wide"].folder
    assert "Raise --max-lora-rank" in problems(wide, max_lora_rank=4)
    assert "another model" in problems(wide, hidden_size=64)
    assert "another model" in problems(wide, num_hidden_layers=1)
    assert "use_dora" in problems(variant(wide, tmp_path, use_dora=True))
    os.truncate(variant(wide, tmp_path) / "adapter_model.safetensors", 5000)
    assert "cut short" in problems(tmp_path)


def fill_with_nan(folder):
    file = folder / "adapter_model.safetensors"
    save_file({name: each * float("nan") for name, each in load_file(file).items()}, file)


def test_check_names_the_adapters_and_the_bad_ones(model, made, tmp_path):
    wide = made["wide"].folder
    fill_with_nan(variant(wide, tmp_path))
    flags = "--lora-modules", f"a={wide}", "--lora-modules", "b=/no/such", f"c={tmp_path}"
    checked = cli("check", "--model", model, "--listen", "127.0.0.1:0", *flags)
    assert checked.returncode == ConfigError.exit_code
    assert "a, b, c" in checked.stdout
    missing, damaged = checked.stderr.splitlines()
    assert "the adapter 'b': /no/such is no folder" in missing
    assert "the adapter 'c'" in damaged
    assert "holds NaN" in damaged


def test_every_node_has_them_when_ready_and_after_a_fault_or_a_restart(model, made, tmp_path):
    folder = shutil.copytree(made["wide"].folder, tmp_path / "a")
    declared = {"a": str(folder), "b": str(made["uneven"].folder)}
    references = {"a": made["wide"].reference, "b": made["uneven"].reference}
    with run_nodes(model, dp=2, lora_modules=declared, **SMALL) as (master, _):
        assert_mixed_batch(master, references, dp_group=0)
        os.kill(master.worker_pids[1], signal.SIGKILL)
        master.wait_recovered()
        assert_mixed_batch(master, references, dp_group=1)

        # The slave's worker lives on, with the old weights under this name.
        master.kill()
        variant(made["late"].folder, folder)
        master.start()
        master.wait_ready()
        assert_mixed_batch(master, references | {"a": made["late"].reference}, dp_group=1)

        # In a start, only the load sees what lies past the header.
        master.kill()
        fill_with_nan(folder)
        master.start()
        assert master.exit_code() == ConfigError.exit_code
        assert "the adapter 'a'" in master.errors[-1]
        assert "holds NaN" in master.errors[-1]
