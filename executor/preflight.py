"""What a node finds out by itself before any worker starts: the model, the layout, the device."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from executor.config.settings import Settings
from executor.config.topology import Topology, make_topology
from executor.errors import ConfigError, Fault
from executor.logs import log
from executor.model import resolve
from executor.model.config import Model, read_model
from executor.model.fingerprint import fingerprint
from executor.model.thinking import find_thinking
from executor.plan import Plan, make_spec
from executor.process.forkserver import ForkServer, fork_server
from stepring.v1.worker_pb2 import Findings

Progress = Callable[[str], object]


async def read_config(settings: Settings, progress: Progress = lambda _: None) -> Model:
    progress(f"reading the config of {settings.model}")
    folder = await resolve.fetch(
        settings.model, resolve.CONFIG_FILES, settings.load_timeout, progress
    )
    model = read_model(folder, settings.max_model_len)
    return replace(model, thinking=await asyncio.to_thread(find_thinking, settings, model))


async def probe(settings: Settings, model: Model, topology: Topology) -> Findings:
    """Asks a short-lived process whether the device and the backend can run this."""
    async with fork_server(settings.load_timeout) as forks:
        return await forks.examine(make_spec(settings, model, topology), preload=False)


async def make_plan(settings: Settings, forks: ForkServer, progress: Progress) -> Plan:
    """Raises every problem that can be known before the weights are downloaded."""
    model = await read_config(settings, progress)
    topology = make_topology(settings.layout, model.shape)
    progress("checking the device and the backend")
    findings = await forks.examine(make_spec(settings, model, topology), preload=True)
    for note in findings.notes:
        log.warning(note)
    if findings.problems:
        raise ConfigError(*findings.problems, *findings.faults)
    if findings.faults:
        raise Fault("\n".join(findings.faults))
    return Plan(settings, model, topology, findings.spec)


async def fetch_weights(plan: Plan, progress: Progress) -> str:
    """Returns their fingerprint."""
    settings = plan.settings
    progress("fetching the weights")
    folder = await resolve.fetch(settings.model, resolve.ALL_FILES, settings.load_timeout, progress)
    if folder != plan.model.folder:
        raise Fault(f"{settings.model} changed on the hub while it was being downloaded")
    return await asyncio.to_thread(fingerprint, folder)
