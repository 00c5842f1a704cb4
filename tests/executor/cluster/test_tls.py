import grpc
import pytest

from stepring import Client, StepringError, Tls
from tests.daemon import cli, free_address, run_daemon, run_nodes, wait_for
from tests.executor.cluster.namespaces import cut_the_cable
from tests.executor.cluster.support import make_cert
from tests.executor.support import NULL
from tests.namespace import run_in_namespace
from tests.reference import Reference

METHODS = [
    "/grpc.health.v1.Health/Check",
    "/stepring.v1.Admin/GetStatus",
    "/stepring.v1.Executor/GetInfo",
    "/stepring.v1.Cluster/Join",
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
]


def as_flags(tls):
    return ["--tls-cert", tls.cert, "--tls-key", tls.key, "--tls-ca", tls.ca]


@pytest.fixture(scope="module")
def certs(tmp_path_factory):
    ours, theirs = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
    foreign = make_cert(theirs, "foreign")
    return {
        "node": make_cert(ours, "node"),
        "client": make_cert(ours, "client"),
        "expired": make_cert(ours, "expired", days=-1),
        "foreign": Tls(foreign.cert, foreign.key, ours / "ca.pem"),
        "distrustful": foreign,
    }


@pytest.fixture(scope="module")
def master(tiny_llama, certs):
    with run_nodes(tiny_llama, backend=NULL, dp=2, tls=certs["node"]) as (master, _):
        yield master


@pytest.mark.parametrize("who", ["client", "plaintext", "nobody", "foreign", "expired"])
def test_every_service_takes_only_a_current_certificate_from_the_ca(master, certs, who):
    ca = certs["node"].ca.read_bytes()
    if who == "plaintext":
        channel = grpc.insecure_channel(master.address)
    else:
        pair = [certs[who].key.read_bytes(), certs[who].cert.read_bytes()] if who in certs else []
        channel = grpc.secure_channel(master.address, grpc.ssl_channel_credentials(ca, *pair))

    def connects(method):
        try:
            list(channel.unary_stream(method)(b"", timeout=10))
        except grpc.RpcError as error:
            return error.code() != grpc.StatusCode.UNAVAILABLE
        return True

    with channel:
        assert list(map(connects, METHODS)) == [who == "client"] * len(METHODS)


def test_the_commands_take_the_same_options(master, certs):
    tls = certs["client"]
    assert master.cli("health", "--deep", *as_flags(tls)).returncode == 0
    env = {"STEPRING_TLS_CERT": tls.cert, "STEPRING_TLS_KEY": tls.key, "STEPRING_TLS_CA": tls.ca}
    for command in (["status"], ["generate", "a"], ["recover", "clear-transfers"]):
        assert master.cli(*command, env=env).returncode == 0


@pytest.mark.parametrize(
    ("who", "text"),
    [
        (None, "If the daemon uses mutual TLS"),
        ("foreign", "If the daemon uses mutual TLS"),
        ("distrustful", "If the daemon uses mutual TLS"),
        ("expired", "certificate has expired"),
    ],
)
def test_a_refused_command_says_what_may_be_wrong(master, certs, who, text):
    done = master.cli("health", *as_flags(certs[who]) if who else ())
    assert done.returncode == 1
    assert text in done.stderr


def test_a_slave_with_another_cas_certificate_never_joins(tiny_llama, master, certs):
    settings = {"nodes": 2, "dp": 2, "node_rank": 1, "master": master.address, "backend": NULL}
    with run_daemon(tiny_llama, wait=False, tls=certs["foreign"], **settings) as slave:
        wait_for(lambda: slave.logged("If the daemon uses mutual TLS"), 60)
        assert not slave.logged("has a node 1 already")


def test_files_that_cannot_work_are_named(certs, tmp_path):
    good = certs["client"]
    (tmp_path / "crlf.pem").write_bytes(good.cert.read_bytes().replace(b"\n", b"\r\n"))
    Client("unix:/none", Tls(tmp_path / "crlf.pem", good.key, good.ca)).close()
    for tls, text in (
        (Tls(good.cert, certs["node"].key, good.ca), "node.key is not the key of"),
        (Tls(good.key, good.cert, good.ca), "must be a PEM certificate"),
        (Tls(good.cert, good.key, good.key), "must be a CA's PEM certificate"),
        (Tls(good.cert, good.key, tmp_path / "absent"), "cannot read .*absent"),
    ):
        with pytest.raises(StepringError, match=text):
            Client("unix:/none", tls)

    served = cli("serve", "--model=m", "--listen", free_address(), *as_flags(certs["expired"]))
    assert (served.returncode, "certificate has expired" in served.stderr) == (78, True)
    assert "set tls_key and tls_ca too" in cli("status", "--tls-cert", good.cert).stderr


def test_two_network_namespaces(tiny_llama, tmp_path):
    for name, address in ("master", "10.77.0.1"), ("slave", "10.77.0.2"):
        make_cert(tmp_path, name, address)
    run_in_namespace(cut_the_cable, tiny_llama, tmp_path, reference=Reference(tiny_llama))
