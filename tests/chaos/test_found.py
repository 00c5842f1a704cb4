"""What the chaos runs have found, each as a test that needs no luck."""

import os
import signal
from contextlib import closing

from stepring.v1 import executor_pb2 as pb
from tests.chaos.cable import Cable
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
