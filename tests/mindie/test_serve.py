"""Real daemons, started from MindIE's files."""

import json
import socket
import subprocess
import sys
from contextlib import contextmanager

from stepring import Client
from tests.daemon import COMMAND, Daemon, cli, environment
from tests.reference import Reference

PROMPTS = [[1, 2, 3], [9, 8, 7, 6, 5]]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def serving(address, log_file, *flags, **env):
    """Unlike run_daemon, gives no --model or --listen, which would beat the files."""
    command = [*COMMAND, "serve", "--device", "cpu", *flags]
    with log_file.open("w") as log, Client(address) as client:
        process = subprocess.Popen(command, env=environment(**env), stderr=log)
        try:
            yield Daemon(process, address, log_file, client)
        finally:
            process.terminate()
            try:
                process.wait(15)
            finally:
                process.kill()
                process.wait(15)
                print(log_file.read_text()[-5000:])


def generate(daemon):
    prompts = daemon.log_file.with_name("prompts.jsonl")
    prompts.write_text("\n".join(json.dumps({"prompt_token_ids": each}) for each in PROMPTS))
    done = daemon.cli("generate", "--input", prompts, "--max-tokens", 8, "--json")
    assert done.returncode == 0, done.stderr
    return [json.loads(line)["token_ids"] for line in done.stdout.splitlines()]


def assert_greedy(model, outputs):
    reference = Reference(model)
    for prompt, tokens in zip(PROMPTS, outputs, strict=True):
        assert len(tokens) == 8
        reference.assert_greedy(prompt, tokens)


def test_a_model_is_served_from_config_json(files, tiny_llama, tmp_path):
    def one_device(servers):
        del servers[0], servers[0]["device"][1]

    config = files.config(modelWeightPath=str(tiny_llama), cpuMemSize=0, npuMemSize=2**-8)
    env = {"RANK_TABLE_FILE": files.table(one_device, server_count="1")}
    address = f"127.0.0.1:{free_port()}"
    with serving(
        address, tmp_path / "log", "--config", config, "--listen", address, **env
    ) as daemon:
        daemon.wait_ready()
        info = daemon.client.info()
        assert (info.kv.block_size, info.model.max_model_len) == (32, 256)
        assert (info.limits.max_step_tokens, info.limits.max_step_sequences) == (512, 24)
        assert info.kv.device_blocks == 2**22 // info.kv.layout.block_bytes
        assert daemon.logged("RANK_TABLE_FILE names the rank table")
        assert_greedy(tiny_llama, generate(daemon))


def test_serve_refuses_a_bad_file_with_exit_78(files):
    config = files.config(worldSize=2)
    served = cli("serve", "--config", config, "--listen", "127.0.0.1:0")
    assert served.returncode == 78
    assert served.stderr == (
        f"stepring serve: worldSize in {config} is 2, but npuDeviceIds has 4: [4, 5, 6, 7]\n"
    )


def test_reading_the_files_loads_no_torch():
    code = "import sys, executor.cli.check; sys.exit('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], env=environment(), timeout=60).returncode == 0
    )
