import json
import shutil
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import torch

from tests.checkpoints import SMOLLM2, SMOLLM2_REVISION, smollm2, tiny_checkpoint
from tests.daemon import cli, is_gone, run_daemon, wait_for


def failure_of(model, **settings):
    """The exit code and the one error of a start that fails."""
    with run_daemon(model, wait=False, **settings) as daemon:
        code = daemon.exit_code()
        assert "Traceback" not in daemon.log_file.read_text()
        [error] = daemon.errors
    return code, error


@contextmanager
def hub(handle):
    """A stand-in for a model hub that has a fault."""

    class Handler(BaseHTTPRequestHandler):
        do_GET = do_HEAD = handle

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_missing_folder(tmp_path):
    code, error = failure_of(tmp_path / "absent")
    assert code == 78
    assert f"there is no folder {tmp_path / 'absent'}" in error


@pytest.mark.parametrize(
    ("status", "exit_code", "text"),
    [(404, 78, "the hub does not offer it"), (418, 1, "could not be downloaded")],
)
def test_a_model_that_the_hub_does_not_give(tmp_path, status, exit_code, text):
    with hub(lambda request: request.send_error(status)) as endpoint:
        env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        code, error = failure_of("no/model", env=env)
    assert code == exit_code
    assert text in error


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_a_stalled_download_ends_with_the_daemon(tmp_path, stop):
    asked, done = threading.Event(), threading.Event()
    with hub(lambda _: (asked.set(), done.wait(60))) as endpoint:
        env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        with run_daemon("slow/model", wait=False, env=env) as daemon:
            assert asked.wait(60)
            children = psutil.Process(daemon.process.pid).children()
            getattr(daemon.process, stop)()
            wait_for(lambda: all(is_gone(child.pid) for child in children), timeout=10)
            assert daemon.exit_code() == (0 if stop == "terminate" else -9)
        done.set()


def test_a_damaged_weight_file(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    code, error = failure_of(folder)
    assert code == 78
    assert "model.safetensors" in error


@pytest.mark.parametrize(
    ("content", "text"),
    [("{", "is not valid JSON"), ("[]", "must hold a JSON object"), ("{}", "model_type")],
)
def test_a_damaged_config(tmp_path, content, text):
    (tmp_path / "config.json").write_text(content)
    code, error = failure_of(tmp_path)
    assert code == 78
    assert text in error


def test_an_unsupported_architecture_is_refused_by_name(tmp_path):
    folder = tiny_checkpoint(
        tmp_path, "llama", architectures=["RwkvForCausalLM"], model_type="rwkv"
    )
    code, error = failure_of(folder)
    assert code == 78
    assert "RwkvForCausalLM" in error


def test_an_address_in_use(tiny_llama, daemon):
    reuse = socket.create_server(("127.0.0.1", 0), reuse_port=True)
    with reuse:
        for address in (daemon.address, f"127.0.0.1:{reuse.getsockname()[1]}"):
            code, error = failure_of(tiny_llama, listen=address)
            assert code == 1
            assert f"{address} is already in use" in error
    assert daemon.cli("health").returncode == 0


def test_an_absent_device(tiny_llama):
    code, error = failure_of(tiny_llama, device="cuda", device_ids=torch.cuda.device_count())
    assert code == 78
    assert "is absent" in error


def test_too_little_memory(tiny_llama):
    code, error = failure_of(tiny_llama, kv_blocks=2**31 - 1)
    assert code == 1
    assert "--kv-blocks" in error


def test_check_prints_the_plan_of_a_hub_model():
    smollm2()
    checked = cli(
        "check", "--model", SMOLLM2, "--revision", SMOLLM2_REVISION, "--device", "cpu", "--json"
    )
    plan = json.loads(checked.stdout)
    assert (checked.returncode, plan["problems"]) == (0, [])
    assert (plan["backend"], plan["dtype"], plan["max_model_len"]) == ("torch", "float32", 8192)
    assert [rank["device_id"] for rank in plan["ranks"]] == [0]


def test_a_folder_has_no_revision(tiny_llama):
    code, error = failure_of(tiny_llama, revision="v2")
    assert code == 78
    assert "--revision is for a model on the hub" in error


def test_a_disk_that_fails_is_no_config_error(tiny_llama):
    unreadable = "/proc/self/mem"  # reading its first page gives EIO
    code, error = failure_of(tiny_llama, tls_cert=unreadable, tls_key=unreadable, tls_ca=unreadable)
    assert code == 1
    assert "Input/output error" in error
    for command in ("serve", "check"):
        refused = cli(command, "--config", unreadable)
        assert refused.returncode == 1
        assert "Input/output error" in refused.stderr


def test_check_prints_every_problem(tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama", hidden_act="relu", quantization_config={"bits": 4})
    checked = cli("check", "--model", folder, "--listen", "unix:/no/such/folder/socket")
    assert checked.returncode == 78
    for text in ("hidden_act", "quantization_config", "cannot listen on"):
        assert text in checked.stderr


def test_tensors_that_the_config_has_no_use_for_are_named(daemon, tiny_llama, tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    shutil.copy(tiny_llama / "model.safetensors", folder)
    with run_daemon(folder, kv_blocks=1) as mismatched:
        assert mismatched.logged("no use for 9 of the checkpoint's tensors, such as model.layers.1")
    assert not daemon.logged("no use for")
