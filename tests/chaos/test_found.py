"""What the chaos runs have found, each as a test that needs no luck."""

import os
import signal
from contextlib import closing

import psutil

from stepring.v1 import executor_pb2 as pb
from tests.chaos.cable import Cable
from tests.chaos.mailbox import Mailbox
from tests.daemon import START_TIMEOUT, free_address, run_daemon, run_nodes, wait_for

NULL = {"backend": "tests.doubles:NullBackend", "dp": 2}


def test_a_slave_has_one_connection_however_often_it_had_to_dial(tiny_llama):
    with closing(Cable(address := free_address())) as cable:
        own = {"master": cable.address}
        with run_nodes(tiny_llama, listen=address, slave=own, **NULL) as (master, slave):
            cable.state, dials = "reset", cable.dials
            wait_for(lambda: cable.dials > dials + 6)
            cable.state = "up"
            master.wait_recovered()
            slave.wait_state(pb.STATE_READY)
            wait_for(lambda: cable.connections == 1, timeout=5)


def test_a_worker_that_is_stopped_while_it_loads_ends_the_start_at_once(tiny_llama):
    options = {"backend": "tests.doubles:FaultyBackend", "backend_options": {"at_load": "hang"}}
    with run_daemon(tiny_llama, wait=False, **options) as daemon:
        wait_for(lambda: daemon.logged("opening the device"), START_TIMEOUT)
        os.kill(daemon.worker_pids[0], signal.SIGSTOP)
        assert daemon.exit_code() == 1
        (record,) = daemon.logged("replacing a worker")
        assert record["reason"] == "a signal has stopped it"


def test_a_rank_whose_last_rendezvous_broke_off_meets_a_new_peer(tiny_llama, tmp_path):
    """Rank 0 hosts the store, and is killed while rank 1 waits there for its address."""
    mailbox, env = Mailbox(tmp_path), {"CHAOS_MAILBOX": str(tmp_path)}
    settings = {"backend": "tests.chaos.backend:ChaosBackend", "tp": 2, "kv_blocks": 8}
    with run_nodes(tiny_llama, env=env, **settings) as (master, _):
        host, guest = map(psutil.Process, master.worker_pids)
        order = mailbox.post("hang", "join", host.pid)
        mailbox.post("raise", "forward", host.pid)
        assert master.cli("health", "--deep").returncode == 1
        wait_for(lambda: not order.is_symlink())
        (port,) = (c.laddr.port for c in host.net_connections() if c.status == psutil.CONN_LISTEN)
        # gloo listens just before it turns to the store.
        wait_for(lambda: {(port,), ()} <= {c.raddr[1:] for c in guest.net_connections()})
        host.kill()
        wait_for(lambda: master.client.status().state == pb.STATE_READY)
        assert master.worker_pids[1] == guest.pid
        master.client.probe()
