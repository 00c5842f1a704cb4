"""A master here, a slave in a second network namespace, and a cable between them that is cut.

test_tls.py runs this inside a network namespace of its own.
"""

import subprocess
from contextlib import ExitStack
from pathlib import Path

from stepring import Tls
from stepring.v1 import executor_pb2 as pb
from tests.daemon import run_daemon, wait_for
from tests.executor.cluster.support import SMALL, assert_decodes_greedily
from tests.zygote import JOIN

MASTER = "10.77.0.1:7650"


def ip(*commands, inside=()):
    for command in commands:
        subprocess.run([*inside, "ip", *command.split()], check=True, timeout=30)


def cut_the_cable(model, certs, reference):
    def tls(name):
        return Tls(certs / f"{name}.pem", certs / f"{name}.key", certs / "ca.pem")

    def cut_and_recover():
        # The far end, so that packets vanish and nothing on this side reports an error.
        ip("link set far down", inside=inside)
        master.wait_state(pb.STATE_RECOVERING)
        slave.wait_state(pb.STATE_RECOVERING)
        assert "node 1 has been silent for" in master.client.status().incidents[0].cause
        ip("link set far up", inside=inside)

    with ExitStack() as stack:
        holder = stack.enter_context(
            subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        )
        own = Path("/proc/self/ns/net").readlink()
        wait_for(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != own)
        inside = ["nsenter", "--net", f"--target={holder.pid}"]
        ip(f"link add near type veth peer name far netns {holder.pid}")
        ip("address add 10.77.0.1/24 dev near", "link set near up")
        ip("address add 10.77.0.2/24 dev far", "link set far up", "link set lo up", inside=inside)

        settings = {"nodes": 2, "tp": 2, "keepalive": 2, "fault_grace": 2, "wait": False} | SMALL
        master = stack.enter_context(
            run_daemon(model, listen=MASTER, tls=tls("master"), **settings)
        )
        settings |= {"node_rank": 1, "master": MASTER, "env": {JOIN: holder.pid}}
        slave = stack.enter_context(run_daemon(model, tls=tls("slave"), **settings))
        master.wait_ready()

        assert_decodes_greedily(master, reference, tls=tls("master"))
        assert_decodes_greedily(master, reference, 30, tls=tls("master"), meanwhile=cut_and_recover)
        slave.wait_ready()
