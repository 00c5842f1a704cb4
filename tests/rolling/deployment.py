"""Restarts gateways and daemons under load, for the upgrade's test and the benchmark."""

import os
from pathlib import Path

from tests.daemon import COMMAND, START_TIMEOUT, free_address, run_daemon, wait_for
from tests.stepring.gateway.support import NAME, run_gateway

SITE = Path(__file__).parent / "site"
SETTINGS = {
    "model_name": NAME,
    "backend": "tests.rolling.site.paced_backend:PacedBackend",
    "kv_blocks": 8192,
    "block_size": 16,
    "bind_cpus": False,
    "drain_timeout": 0.2,  # so that streams have to move
}


class Deployment:
    """A daemon is of the release in its `checkout`, or of this one if that is None."""

    def __init__(self, stack, folder, checkouts):
        self._stack, self._folder = stack, folder
        self.daemons = [self._start_daemon(free_address(), each) for each in checkouts]
        for daemon in self.daemons:
            daemon.wait_ready()
        self.gateways, self.addresses = [], []
        self.add_gateway()

    def add_gateway(self):
        self.gateways.append(gateway := self._start_gateway())
        self.addresses.append(gateway.address)

    def restart_daemon(self, index, checkout=None):
        """Once it has streams."""
        old = self.daemons[index]
        wait_for(lambda: old.client.status().groups[0].requests_in_flight, START_TIMEOUT)
        up = f"{old.address} is up"
        before = [each.log().count(up) for each in self.gateways]
        old.process.terminate()
        assert old.exit_code() == 0
        self.daemons[index] = self._start_daemon(old.address, checkout)
        self.daemons[index].wait_ready()
        for gateway, count in zip(self.gateways, before, strict=True):
            wait_for(lambda gateway=gateway, count=count: gateway.log().count(up) > count)

    def replace_gateway(self, index):
        """Once it has streams. Clients find out by themselves that it has gone."""
        old = self.gateways[index]
        wait_for(lambda: old.requests, START_TIMEOUT)
        old.process.terminate()
        assert old.process.wait(60) == 0
        self.gateways[index] = new = self._start_gateway()
        self.addresses[index] = new.address

    def _start_daemon(self, address, checkout):
        settings = SETTINGS | {"listen": address}
        if checkout:
            settings["command"] = ["env", f"PYTHONPATH={checkout}{os.pathsep}{SITE}", *COMMAND]
            settings["backend"] = "paced_backend:PacedBackend"
        # Outside of pytest it is set, and 0.1.0 has no such flag.
        settings["speculate"] = None if checkout else "off"
        return self._stack.enter_context(run_daemon(self._folder, wait=False, **settings))

    def _start_gateway(self):
        return self._stack.enter_context(run_gateway([each.address for each in self.daemons]))
