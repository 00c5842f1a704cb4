"""`stepring check`. Most tests call it in this process, and stop short of starting a worker."""

import json
import os
import subprocess

import pytest

from executor.cli import main
from tests.checkpoints import tiny_checkpoint
from tests.daemon import EXEC, cli
from tests.executor.config.mindie.support import MASTER, Files

# Reserved for documentation, so no machine has them. `check` only tries to bind its own.
AWAY = ["203.0.113.1", "203.0.113.2"]
OURS = ("STEPRING_", "RANK_TABLE_FILE", "MIES_", "HOST_IP", "NPU_MEMORY_FRACTION")


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def check(monkeypatch, capsys):
    def run(*arguments, env=()):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(OURS)}
        monkeypatch.setattr(os, "environ", inherited | dict(env))
        code = main(["check", *map(str, arguments)])
        out, err = capsys.readouterr()
        return (code, json.loads(out)) if "--json" in arguments else (code, out, err)

    return run


def test_a_laptop_sees_the_whole_clusters_plan(files, check):
    config, table = files.cluster(dp=2, moe_ep=2, moe_tp=2), files.table(hosts=AWAY)
    code, plan = check("--config", config, "--rank-table", table, "--insecure", "--json")
    assert (code, plan["problems"]) == (0, [])
    assert (plan["nodes"], plan["node_rank"], plan["device"]) == (2, None, None)
    assert plan["sizes"] == {"tp": 2, "dp": 2, "pp": 1, "cp": 1, "sp": 1, "ep": 2, "etp": 2}
    assert [(each["host"], each["device_id"], each["dp_group"]) for each in plan["ranks"]] == [
        (AWAY[0], 0, 0),
        (AWAY[0], 1, 0),
        (AWAY[1], 6, 1),
        (AWAY[1], 7, 1),
    ]
    assert (plan["groups"]["ep"], plan["lockstep"]) == ([[0, 2], [1, 3]], True)
    assert plan["settings"]["ep"] == {"value": 2, "from": f"moe_ep in {config}"}
    notes = "\n".join(plan["notes"])
    assert "cannot tell which server" in notes
    assert "/no/such/weights" in notes
    of_config, of_table = plan["files"]
    assert "BackendConfig.ScheduleConfig.maxBatchSize" in of_config["used"]
    assert "ServerConfig.port" in of_config["unused"]
    assert of_table["unused"] == ["version", "server_list[].device[].device_ip"]


def test_the_same_as_text(files, check):
    env = {"RANK_TABLE_FILE": files.table()}
    code, out, err = check("--config", files.cluster(dp=2, moe_ep=2), env=env)
    assert (code, err) == (0, "")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    for line in (
        "sizes tp 2, dp 2, pp 1, cp 1, sp 1, ep 2, etp 2",
        "RANK NODE LOCAL RANK DEVICE ID DP GROUP HOST",
        "3 1 1 7 1 127.0.0.2",
        "ep groups {0,2} {1,3}",
        f"rank_table {env['RANK_TABLE_FILE']} (RANK_TABLE_FILE)",
        f"worldSize gives way to device_id in {env['RANK_TABLE_FILE']}",
    ):
        assert line in lines
    assert (
        lines.index("used")
        < lines.index("not used")
        < lines.index("ServerConfig: port httpsEnabled")
    )


def test_another_machines_address_is_a_note(files, check, tiny_llama):
    config, table = files.cluster(modelWeightPath=str(tiny_llama)), files.table(hosts=AWAY)
    flags = "--config", config, "--rank-table", table, "--insecure", "--json"
    code, plan = check(*flags, env={"MIES_CONTAINER_IP": AWAY[1]})
    assert (code, plan["node_rank"], plan["architecture"]) == (0, 1, "LlamaForCausalLM")
    assert any(f"cannot listen on {AWAY[1]}:2120" in note for note in plan["notes"])


def test_problems_come_with_as_much_of_the_plan_as_is_known(files, check):
    config = files.cluster(cacheBlockSize=0, inferMode="other")
    flags = "--config", config, "--rank-table", files.table(hosts=AWAY)
    code, out, err = check(*flags)
    names = {line.split()[2] for line in err.splitlines()}
    assert (code, names) == (78, {"cacheBlockSize", "inferMode", "interNodeTLSEnabled"})
    assert "tp groups   {0,1,2,3}" in out


def test_no_plan_is_made_of_a_size_that_is_wrong(files, check):
    code, plan = check("--config", files.cluster(tp="two"), "--rank-table", files.table(), "--json")
    assert (code, plan["ranks"], len(plan["problems"])) == (78, [], 1)
    assert len(plan["files"]) == 2


def test_the_models_limits_are_told_under_the_users_names(files, tiny_llama):
    def problem(**keys):
        config = files.cluster(modelWeightPath=str(tiny_llama), **keys)
        checked = cli("check", "--config", config, "--rank-table", files.table(), "--json")
        (found,) = json.loads(checked.stdout)["problems"]
        return found

    assert "limit of 512 (max_model_len is maxSeqLen in " in problem(maxSeqLen=513)
    assert "the model has no experts" in problem(moe_ep=4)
    assert "ep is moe_ep in " in problem(moe_ep=4)


def test_moe_tp_is_shown_even_without_the_model(files, check):
    flags = "--config", files.cluster(moe_tp=4), "--rank-table", files.table(), "--json"
    assert check(*flags)[1]["groups"]["etp"] == [[0, 1, 2, 3]]


def test_a_missing_folder_that_a_flag_names_is_a_problem(check, tmp_path):
    flags = "--model", tmp_path / "none", "--tp", 2, "--listen", "127.0.0.1:0", "--json"
    code, plan = check(*flags)
    assert (code, len(plan["ranks"])) == (78, 2)
    assert "there is no folder" in plan["problems"][0]


def test_tls_files_are_tried(files, check, tmp_path):
    config = files.cluster(interNodeTLSEnabled=True, interNodeTlsCaPath="tls")

    def problems():
        return check("--config", config, "--rank-table", files.table(), "--json")[1]["problems"]

    def make(cert, key):
        command = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ed25519",
            "-nodes",
            "-subj",
            "/CN=test",
            "-days",
            "1",
        ]
        options = {"cwd": tmp_path / "tls", "check": True, "capture_output": True, "timeout": 30}
        subprocess.run([*command, "-out", cert, "-keyout", key], **options)

    assert problems() == [
        f"cannot read {tmp_path}/tls/node.pem: No such file or directory "
        f"(interNodeTlsCert in {config})"
    ]
    (tmp_path / "tls").mkdir()
    make("node.pem", "node.key")
    make("ca.pem", "ca.key")
    assert problems() == []
    (tmp_path / "tls/ca.key").replace(tmp_path / "tls/node.key")
    assert "node.key is not the key of" in problems()[0]


def test_a_name_that_the_locale_cannot_print(files):
    flags = "--config", files.config(modelName="模型"), "--listen", "127.0.0.1:0"
    checked = cli("check", *flags, env={"PYTHONIOENCODING": "ascii"}, command=EXEC)
    assert checked.returncode == 0
    assert r"\u6a21\u578b" in checked.stdout


def test_on_a_node_a_worker_is_asked_too(files, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "llama", hidden_act="relu")
    config = files.cluster(modelWeightPath=str(folder))
    flags = "--rank-table", files.table(), "--device", "cpu", "--listen", "127.0.0.1:0", "--json"
    checked = cli("check", "--config", config, *flags, env=MASTER)
    plan = json.loads(checked.stdout)
    assert (checked.returncode, plan["backend"], plan["dtype"]) == (78, "torch", "float32")
    assert [each["node"] for each in plan["ranks"]] == [0, 0, 1, 1]
    assert any("hidden_act" in problem for problem in plan["problems"])
