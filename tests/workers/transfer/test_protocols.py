"""A Mooncake protocol that would be ignored is refused."""

import os

import pytest

from stepring.v1.worker_pb2 import Findings
from workers.transfer import protocols

# The libraries of each wheel, and what they hold that matters.
BUILDS = {
    "plain": {"engine.so": b"MC_FORCE_TCP is set, using TCP transport only"},
    "npu 0.3.11": {
        "libtransfer_engine.so": b"",
        "ascend_transport.so": b"",
        "libmooncake_common.so": b"MC_FORCE_TCP",
    },
    "npu 0.3.12": {
        "libtransfer_engine.so": b"MC_FORCE_TCP is set, using TCP transport only",
        "ascend_transport.so": b"",
    },
}


@pytest.mark.parametrize(
    ("build", "adapters", "variables", "followed"),
    [
        ("plain", [], {}, ["tcp"]),
        ("plain", ["mlx5_0"], {}, ["tcp", "rdma"]),
        ("plain", ["mlx5_0"], {"MC_FORCE_TCP": "0"}, ["tcp"]),  # any value counts
        ("npu 0.3.11", ["mlx5_0"], {}, ["ascend"]),
        ("npu 0.3.11", [], {"MC_FORCE_TCP": "1"}, ["ascend"]),
        ("npu 0.3.12", ["mlx5_0"], {}, ["tcp", "ascend"]),
        ("npu 0.3.12", [], {"MC_FORCE_TCP": "1"}, ["tcp"]),
    ],
)
def test_only_what_the_build_follows_is_taken(
    tmp_path, monkeypatch, build, adapters, variables, followed
):
    for name, content in BUILDS[build].items():
        (tmp_path / name).write_bytes(content)
    for name in adapters:
        (tmp_path / "infiniband" / name).mkdir(parents=True)
    monkeypatch.setattr(protocols, "RDMA_DEVICES", tmp_path / "infiniband")
    monkeypatch.setattr(os, "environ", variables)

    def choose(protocol):
        findings = Findings(spec={"transfer": {"mooncake_protocol": protocol}})
        protocols.choose(findings, [tmp_path / name for name in BUILDS[build]])
        return findings.spec.transfer.mooncake_protocol, findings.problems

    assert choose("") == (followed[0], [])
    for protocol in "tcp", "rdma", "ascend":
        chosen, problems = choose(protocol)
        assert (chosen, not problems) == (protocol, protocol in followed)
        assert all(f"Use --mooncake-protocol {followed[0]} or" in each for each in problems)
