"""A real model over two nodes, with the `--backend` of the conformance suite."""

import json
import re
import time
from pathlib import Path

import grpc
import pytest

from stepring import StepringError
from tests.checkpoints import tiny_checkpoint
from tests.conformance.support import TINY
from tests.daemon import run_nodes
from tests.executor.profiling.support import assert_profiles, assert_shows_two_steps, run_two_steps


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [tmp_path_factory.mktemp("traces") / name for name in ("master", "slave")]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, folders, target):
    model = tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama", **TINY)
    settings = {"tp": 2, "kv_blocks": 8, "max_model_len": 128, "stage_id": 3, **target}
    slave = {"profile_dir": folders[1]}
    with run_nodes(model, profile_dir=folders[0], slave=slave, **settings) as (master, _):
        yield master


def test_every_rank_of_every_node_writes_a_trace_with_its_steps_labelled(daemon, folders):
    before = int(time.time())
    for rank, path in enumerate(assert_profiles(daemon)):
        assert path.parent == folders[rank]
        assert before <= int(re.fullmatch(rf"stage3_rank{rank}_(\d+)\.json", path.name)[1])


def test_the_command_takes_a_prefix_and_prints_the_paths(daemon, folders):
    assert daemon.cli("profile", "start", "--prefix", "warm.v2").returncode == 0
    again = daemon.cli("profile", "start")
    assert (again.returncode, "stop it first" in again.stderr) == (1, True)
    run_two_steps(daemon)
    paths = daemon.cli("profile", "stop").stdout.splitlines()
    for rank, (path, folder) in enumerate(zip(paths, folders, strict=True)):
        assert path.startswith(f"{folder}/warm.v2_rank{rank}_")
        assert_shows_two_steps(path)
    printed = json.loads(daemon.cli("profile", "stop", "--json").stdout)
    assert [trace["path"] for trace in printed["traces"]] == paths


def test_a_file_that_has_the_traces_name_is_kept(daemon, folders):
    before = int(time.time())
    daemon.client.start_profile("same")
    others = [folders[0] / f"same_rank0_{t}.json" for t in range(before, int(time.time()) + 1)]
    for path in others:
        path.write_text("another instance's")
    path = Path(daemon.client.stop_profile().traces[0].path)
    assert path.name.endswith("-2.json")
    assert {each.read_text() for each in others} == {"another instance's"}


@pytest.mark.parametrize("prefix", ["../up", "/abs", "a/b", "..", ".a", "a\0", "a\n", "x" * 101])
def test_a_prefix_cannot_leave_the_folder(daemon, prefix):
    with pytest.raises(StepringError, match="prefix: it starts a file's name") as refusal:
        daemon.client.start_profile(prefix)
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
