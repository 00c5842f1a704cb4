"""What is refused at link time, and the two ways that KV can travel."""

import subprocess
from ctypes.util import find_library

import grpc
import psutil
import pytest

from executor.config.load import load_settings
from executor.errors import ConfigError
from stepring import StepringError, Tls
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import tiny_checkpoint
from tests.daemon import ROOT, wait_for
from tests.executor.transfer.mooncake_run import pull_over_mooncake
from tests.executor.transfer.support import assert_same_tokens, run_all
from tests.namespace import run_in_namespace


def test_a_link_says_why_it_has_failed(model, tmp_path):
    other = tiny_checkpoint(
        tmp_path,
        "llama",
        hidden_size=96,
        num_attention_heads=6,
        num_key_value_heads=3,
        rope_theta=5e5,
    )
    prefill = {"role": "prefill"}
    sides = (
        {"role": "decode", "kv_link_timeout": 1},
        prefill | {"model": other},
        prefill | {"dtype": "bfloat16"},
    )
    with run_all(model, *sides) as (decode, *peers):
        reasons = {
            peers[0].address: "rope_theta is 500000 on the prefill side and unset on the decode",
            peers[1].address: "dtype is bfloat16 on the prefill side and float32 on the decode",
            decode.address: "this one's role is decode",
            f"unix:{tmp_path}/nobody": "cannot connect",
        }
        for peer, reason in reasons.items():
            assert decode.client.link(peer).state == pb.LINK_STATE_WAITING
            with pytest.raises(StepringError, match=reason):
                decode.client.wait_linked(peer, 60)
        assert {link.state for link in decode.client.status().links} == {pb.LINK_STATE_FAILED}
        for peer, reason in ("no port", "host:port"), ("example.invalid:1", "from anyone who"):
            with pytest.raises(StepringError, match=reason):
                decode.client.link(peer)


def test_the_ranks_ports_are_under_mutual_tls_too(model, reference, tmp_path):
    subprocess.run(
        [ROOT / "examples/make_certs.sh", tmp_path, "node", "127.0.0.1", "localhost"],
        check=True,
        timeout=60,
    )
    tls = Tls(tmp_path / "node.pem", tmp_path / "node.key", tmp_path / "ca.pem")
    with run_all(model, {"role": "prefill", "tls": tls}, {"role": "decode", "tls": tls}) as sides:
        assert_same_tokens(*sides, reference, tls)
        sockets = psutil.Process(sides[0].worker_pids[0]).net_connections()
        (port,) = wait_for(lambda: [s.laddr.port for s in sockets if s.status == "LISTEN"])

        def greet(channel):
            with channel:
                read = channel.stream_stream("/stepring.v1.internal.KvBlocks/Read")
                return next(read(iter([b""]), timeout=30))

        address = f"127.0.0.1:{port}"
        assert greet(grpc.secure_channel(address, tls.client_credentials())).endswith(b"stepring")
        anonymous = grpc.ssl_channel_credentials(tls.ca.read_bytes())
        for channel in grpc.insecure_channel(address), grpc.secure_channel(address, anonymous):
            with pytest.raises(grpc.RpcError):
                greet(channel)


@pytest.mark.skipif(
    not all(map(find_library, ("ibverbs", "rdmacm"))),
    reason="Mooncake needs libibverbs1 and librdmacm1",
)
def test_mooncake_carries_kv_over_tcp(model, reference):
    """In a network namespace, since Mooncake listens on every interface."""
    run_in_namespace(pull_over_mooncake, model, reference=reference)


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ({"kv_transport": "mooncake"}, "Mooncake listens on every interface"),
        ({"kv_transport": "mooncake", "insecure": True, "listen": "0.0.0.0:1"}, "set --kv-host"),
        ({"kv_host": "192.0.2.1"}, "serve KV to anyone"),
    ],
)
def test_no_port_is_opened_to_others_unasked(flags, text):
    with pytest.raises(ConfigError, match=text):
        load_settings({"model": "any"} | flags, {})
