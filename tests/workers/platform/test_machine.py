"""Cgroup limits, the choice of device, and the kinds of failure."""

import math
import os

import pytest
import torch

from stepring.v1.worker_pb2 import Failure, Findings, Spec
from workers.errors import ConfigError
from workers.platform import ascend, checks, cpu, cuda, device, memory, tensors
from workers.platform.failures import failure_kind

MIB = 2**20


def process(folder, cgroup, mounts, files):
    """Writes what /proc/self and the cgroup mounts would hold."""
    lines = [f"1 0 0:1 {root} {folder / at} rw shared:9 - {kind}" for root, at, kind in mounts]
    for name, content in (files | {"cgroup": cgroup, "mountinfo": "\n".join(lines)}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")
    return folder


@pytest.mark.parametrize("limit", ["memory.max", "memory.high"])
def test_cgroup_v2_with_the_limit_on_an_ancestor(tmp_path, limit):
    files = {
        "cg/a/b/memory.max": "max",
        "cg/a/b/memory.current": MIB,
        "cg/a/b/cpu.max": "max 100000",
        f"cg/a/{limit}": 100 * MIB,
        "cg/a/memory.current": 90 * MIB,
        "cg/a/memory.stat": f"file {50 * MIB}\ninactive_file {20 * MIB}\nactive_file {5 * MIB}",
        "cg/a/cpu.max": "150000 100000",
    }
    folder = process(tmp_path, "0::/a/b", [("/", "cg", "cgroup2 cgroup2 rw")], files)
    assert memory.available_host_bytes(folder) == 35 * MIB
    assert (cpu.cpu_quota(folder), cpu.usable_cores(folder)) == (1.5, 1)


def test_cgroup_v1_in_a_container(tmp_path):
    mounts = [
        ("/docker/x", "memory", "cgroup cgroup rw,memory"),
        ("/docker/x", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
        ("/docker/other", "other", "cgroup cgroup rw,memory"),
        ("/", "unified", "cgroup2 cgroup2 rw"),
    ]
    files = {
        "memory/job/memory.limit_in_bytes": 9223372036854771712,
        "memory/job/memory.usage_in_bytes": MIB,
        "memory/memory.limit_in_bytes": 64 * MIB,
        "memory/memory.usage_in_bytes": 60 * MIB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {8 * MIB}",
        "other/memory.limit_in_bytes": 0,
        "other/memory.usage_in_bytes": 0,
        "cpu/cpu.cfs_quota_us": 20000,
        "cpu/cpu.cfs_period_us": 100000,
    }
    folder = process(tmp_path, "4:memory:/docker/x/job\n2:cpu,cpuacct:/docker/x", mounts, files)
    assert memory.available_host_bytes(folder) == 12 * MIB
    assert (cpu.cpu_quota(folder), cpu.usable_cores(folder)) == (0.2, 1)


def test_no_limits(tmp_path):
    files = {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
    folder = process(tmp_path, "1:cpu:/", [("/", "cpu", "cgroup cgroup rw,cpu")], files)
    assert memory.available_host_bytes(folder) > 100 * MIB
    assert cpu.cpu_quota(folder) == math.inf
    assert cpu.usable_cores(folder) == len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("workers", "bound_to", "quota", "threads"),
    [(1, 16, 99, 16), (4, 16, 99, 4), (4, 4, 99, 4), (4, 4, 9, 2), (3, 6, 99, 5), (40, 1, 99, 1)],
)
def test_workers_share_the_cores(monkeypatch, workers, bound_to, quota, threads):
    monkeypatch.setattr(cpu, "_NODE_CORES", 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(bound_to))
    monkeypatch.setattr(cpu, "cpu_quota", lambda _: quota)
    assert cpu.usable_cores(workers=workers) == threads


def test_threads_follow_the_usable_cores_unless_set(monkeypatch):
    monkeypatch.setattr(cpu, "usable_cores", lambda workers: 4 // workers)
    device.select("cpu", 0)
    assert torch.get_num_threads() == 1
    monkeypatch.delenv("OMP_NUM_THREADS")
    device.select("cpu", 0, local_workers=2)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(("cores", "workers", "threads"), [(192, 8, 4), (192, 1, 4), (16, 8, 2)])
def test_an_accelerators_worker_takes_a_few_threads(monkeypatch, cores, workers, threads):
    monkeypatch.setattr(cpu, "usable_cores", lambda workers: cores // workers)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch, "set_num_threads", (asked := []).append)
    device.select("cuda", 0, workers)
    monkeypatch.delenv("OMP_NUM_THREADS")
    device.select("cuda", 0, workers)
    assert asked == [threads]


@pytest.mark.parametrize(
    ("gpus", "spec", "chosen", "named"),
    [
        (0, {}, "cpu", []),
        (2, {"device_ids": [0, 1]}, "cuda", []),
        (2, {"device_ids": [1, 2]}, "cuda", ["cuda device 2 is absent"]),
        (0, {"device": "cuda"}, "cuda", ["finds no GPU"]),
        (2, {"device": "tpu"}, "tpu", ["'tpu'"]),
    ],
)
def test_choice_of_device(monkeypatch, gpus, spec, chosen, named):
    monkeypatch.setattr(ascend, "present", lambda: False)
    monkeypatch.setattr(cuda, "LIBRARY", "libabsent.so")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    findings = Findings(spec=Spec(**spec))
    checks.check(findings)
    assert findings.spec.device == chosen
    assert all(part in problem for part, problem in zip(named, findings.problems, strict=True))


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: tensors.buffer(torch.device("cpu"), [2**60], torch.uint8),
    ],
)
def test_a_real_allocation_failure_is_out_of_memory(allocate):
    with pytest.raises((RuntimeError, OSError)) as caught:
        allocate()
    assert failure_kind(caught.value) == Failure.KIND_OUT_OF_MEMORY


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (ConfigError("out of memory"), Failure.KIND_CONFIG),
        (torch.OutOfMemoryError(), Failure.KIND_OUT_OF_MEMORY),
        (RuntimeError("CUDA error: out of memory"), Failure.KIND_OUT_OF_MEMORY),
        (RuntimeError("CUDA error: an illegal memory access"), Failure.KIND_DEVICE),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed"), Failure.KIND_NETWORK),
        (torch.distributed.DistStoreError("timed out"), Failure.KIND_NETWORK),
        (ValueError("anything else"), Failure.KIND_UNSPECIFIED),
    ],
)
def test_failure_kind(error, kind):
    assert failure_kind(error) == kind
