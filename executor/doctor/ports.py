"""Whether the daemon could listen where its settings say. Each address is bound, and let go."""

import os
from collections.abc import Iterator

from executor.address import Address
from executor.config.settings import Settings
from executor.doctor.finding import Finding
from executor.errors import Fault
from stepring import StepringError
from stepring.discovery import is_a_units


def examine(settings: Settings, workers: int) -> Iterator[Finding]:
    for flag, address in _addresses(settings, workers):
        yield _try(flag, address)
    try:
        if tls := settings.tls:
            tls.server_credentials()
            yield Finding("ports", "ok", "the TLS files can be used", is_shareable=True)
    except StepringError as error:
        yield Finding("ports", "problem", str(error))


def _addresses(settings: Settings, workers: int) -> Iterator[tuple[str, Address]]:
    host = settings.address.host or "127.0.0.1"
    yield "--listen", settings.address
    if settings.metrics_listen:
        yield "--metrics-listen", Address.parse(settings.metrics_listen)
    if settings.rendezvous_port:
        yield "--rendezvous-port", Address(host, settings.rendezvous_port)
    for port in range(settings.kv_port, settings.kv_port + workers) if settings.kv_port else ():
        yield "--kv-port", Address(settings.kv_host or host, port)


def _try(flag: str, address: Address) -> Finding:
    path = address.path
    if path and os.access(path, os.F_OK) and path.is_socket():
        # Only a call could tell a living daemon from the file that a killed one has left.
        text = f"{address} exists. If `stepring health` answers there, stop it or change {flag}"
        return Finding("ports", "warning", text)
    if path and is_a_units(path) and not os.access(path.parent, os.W_OK):
        return Finding("ports", "ok", f"{address} is for systemd to make room for ({flag})")
    try:
        address.ensure_free(flag)
    except Fault as fault:
        return Finding("ports", "problem", str(fault))
    return Finding("ports", "ok", f"{address} is free ({flag})")
