"""A node's workers: what they are given, and what they hold."""

from pathlib import Path

import psutil

from tests.daemon import EXEC, generate, run_daemon


def test_capacity_is_the_minimum_over_ranks_which_get_mindies_flags(null):
    with null(tp=2, device_ids="4,6", backend_options={"blocks_by_rank": [50, 20]}) as daemon:
        assert daemon.client.info().kv.device_blocks == 20
        words = psutil.Process(daemon.worker_pids[1]).cmdline()
        expected = {
            "--local_rank": "1",
            "--local_world_size": "2",
            "--npu_num_per_dp": "2",
            "--npu_device_id": "6",
            "--parent_pid": str(daemon.process.pid),
            "--shm_name_prefix": f"stepring-{daemon.process.pid}",
        }
        assert {flag: words[words.index(flag) + 1] for flag in expected} == expected


def test_no_torch_in_the_daemon_no_grpc_in_a_worker_and_nothing_in_dev_shm(tiny_llama):
    with run_daemon(tiny_llama, command=EXEC, kv_blocks=64, swap_gib=0.001) as daemon:
        assert generate(daemon, [[1]], 2)
        daemon.client.tokenizer()
        process = psutil.Process(daemon.process.pid)
        own, forker, worker = (
            Path(f"/proc/{each.pid}/maps").read_text() for each in (process, *process.children())
        )
    assert ("cygrpc" in forker, "libtorch" in forker) == (False, True)
    assert ("cygrpc" in own, "libtorch" in own) == (True, False)
    assert ("cygrpc" in worker, "libtorch" in worker) == (False, True)
    assert "/memfd:stepring" in own
    assert "/dev/shm" not in own + worker
