"""Real daemons, started from MindIE's files."""

import subprocess
import sys
from contextlib import contextmanager

from stepring import Client
from tests.daemon import COMMAND, Daemon, cli, environment, free_address, generate
from tests.reference import Reference

PROMPTS = [[1, 2, 3], [9, 8, 7, 6, 5]]


@contextmanager
def serving(address, log_file, *flags, **env):
    """Unlike run_daemon, gives no --model or --listen, which would beat the files."""
    command = [*COMMAND, "serve", "--device", "cpu", *flags]
    with Client(address) as client:
        daemon = Daemon(command, environment(**env), address, log_file, client, None)
        try:
            yield daemon
        finally:
            daemon.process.terminate()
            try:
                daemon.process.wait(15)
            finally:
                daemon.kill()
                print(log_file.read_text()[-5000:])


def assert_greedy(model, daemon):
    reference, outputs = Reference(model), generate(daemon, PROMPTS, 8)
    for prompt, tokens in zip(PROMPTS, outputs, strict=True):
        assert len(tokens) == 8
        reference.assert_greedy(prompt, tokens)


def test_a_model_is_served_from_config_json(files, tiny_llama, tmp_path):
    def one_device(servers):
        del servers[0], servers[0]["device"][1]

    config = files.config(modelWeightPath=str(tiny_llama), cpuMemSize=0, npuMemSize=2**-8)
    env = {"RANK_TABLE_FILE": files.table(one_device, server_count="1")}
    address = free_address()
    with serving(
        address, tmp_path / "log", "--config", config, "--listen", address, **env
    ) as daemon:
        daemon.wait_ready()
        info = daemon.client.info()
        assert (info.kv.block_size, info.model.max_model_len) == (32, 256)
        assert (info.limits.max_step_tokens, info.limits.max_step_sequences) == (512, 24)
        assert info.kv.device_blocks == 2**22 // info.kv.layout.block_bytes
        assert daemon.logged("RANK_TABLE_FILE names the rank table")
        assert_greedy(tiny_llama, daemon)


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


def test_two_nodes_start_from_one_config_json_and_a_rank_table(files, tiny_llama, tmp_path):
    def one_device_each(servers):
        for server, rank in zip(servers, "10", strict=True):
            server["device"] = [server["device"][0] | {"rank_id": rank}]

    port = free_address().rpartition(":")[2]
    config = files.cluster(
        modelWeightPath=str(tiny_llama), multiNodesInferPort=port, cpuMemSize=0, npuMemSize=2**-8
    )
    env = {"RANK_TABLE_FILE": files.table(one_device_each)}

    def node(host, **clue):
        return serving(f"{host}:{port}", tmp_path / host, "--config", config, **clue, **env)

    with (
        node("127.0.0.2", MIES_CONTAINER_IP="", HOST_IP="127.0.1.2") as slave,
        node("127.0.0.1", MIES_CONTAINER_IP="127.0.0.1") as master,
    ):
        master.wait_ready()
        slave.wait_ready()
        assert [worker.rank for worker in master.client.status().workers] == [0, 1]
        assert [worker.rank for worker in slave.client.status().workers] == [1]
        assert master.client.info().model.name == "chat"
        assert_greedy(tiny_llama, master)
