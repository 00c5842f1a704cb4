"""A name whose addresses change, under TLS, in namespaces with a hosts file of their own."""

import json
import subprocess
from contextlib import ExitStack, closing
from http.client import HTTPConnection

from stepring import Client, Tls
from tests.daemon import COMMAND, ROOT, environment, run_daemon, wait_for
from tests.namespace import run_in_namespace

PREFILL, FIRST, SECOND = "127.0.0.2", "127.0.0.3", "127.0.0.4"
WITH_HOSTS = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"']


def test_daemons_come_and_go_with_a_name_that_their_certificates_have(model, tmp_path):
    run_in_namespace(follow_names, model.folder, tmp_path)


def follow_names(model, folder):
    def start(host, role):
        """Its certificate has no address but 127.0.0.1, which is not its own."""
        name = f"{role}.test"
        settings = {"tls_cert": f"{role}.pem", "tls_key": f"{role}.key", "tls_ca": "ca.pem"}
        settings |= {"backend": "tests.doubles:NullBackend", "model_name": "tiny", "role": role}
        daemon = run_daemon(model, listen=f"{host}:7650", wait=False, cwd=folder, **settings)
        stack.enter_context(daemon)
        tls = Tls(*(folder / settings[f"tls_{each}"] for each in ("cert", "key", "ca")))
        return stack.enter_context(Client(f"{name}@{host}:7650", tls))

    def name_decodes(*hosts):
        lines = [f"{PREFILL} prefill.test", *(f"{host} decode.test" for host in hosts)]
        (folder / "hosts").write_text("".join(f"{line}\n" for line in lines))

    def logs(text):
        wait_for(lambda: text in (folder / "log").read_text(), 120)

    def assert_served_by(decode):
        before = decode.status().kv_transfer.pulls_ok
        body = {"model": "tiny", "prompt": [300 + before] * 16, "max_tokens": 1}
        with closing(HTTPConnection("127.0.0.1", 8000, 120)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            assert json.load(connection.getresponse())["choices"][0]["text"] == f" w{301 + before}"
        assert decode.status().kv_transfer.pulls_ok == before + 1

    for role in "prefill", "decode":
        subprocess.run([ROOT / "examples/make_certs.sh", folder, role, f"{role}.test"], check=True)
    with ExitStack() as stack:
        start(PREFILL, "prefill")
        first = start(FIRST, "decode")
        second = start(SECOND, "decode")
        name_decodes(FIRST)
        flags = ["--target=dns:decode.test:7650", "--prefill=dns:prefill.test:7650"]
        flags += ["--tls-cert=prefill.pem", "--tls-key=prefill.key", "--tls-ca=ca.pem"]
        gateway = subprocess.Popen(
            [*WITH_HOSTS, folder / "hosts", *COMMAND, "gateway", *flags],
            env=environment(),
            cwd=folder,
            stderr=stack.enter_context((folder / "log").open("w")),
        )
        stack.callback(lambda: print((folder / "log").read_text()))
        stack.callback(gateway.wait, 60)
        stack.callback(gateway.terminate)

        for each in f"prefill.test@{PREFILL}", f"decode.test@{FIRST}":
            logs(f"{each}:7650 is up")
        assert_served_by(first)
        name_decodes()
        logs("its daemons stay as they were")
        assert_served_by(first)
        name_decodes(FIRST, SECOND)
        logs(f"{SECOND}:7650 is up")
        name_decodes(SECOND)
        wait_for(lambda: not first.status().groups[0].scheduler)
        assert_served_by(second)
