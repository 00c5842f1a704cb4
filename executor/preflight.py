"""What a node finds out by itself before any worker starts: the model, the layout, the device."""

from collections.abc import Callable

from executor.config.settings import Settings
from executor.config.topology import make_topology
from executor.errors import ConfigError, Fault
from executor.logs import log
from executor.model import fetch
from executor.model.config import (
    Model,
    make_model,
    resolve_call,
    trusts_remote_code,
    with_chat_template,
)
from executor.model.template_file import read_template
from executor.plan import Plan, make_spec
from executor.process.forkserver import ForkServer
from stepring._shared.weight_files import are_all_there

Progress = Callable[[str], object]


async def read_model(
    settings: Settings, forks: ForkServer, progress: Progress = lambda _: None
) -> Model:
    template = read_template(settings.chat_template)
    progress(f"reading the config of {settings.model}")
    patterns = fetch.CONFIG_FILES + (fetch.CODE_FILES if trusts_remote_code(settings) else ())
    folder = await fetch.fetch(settings, patterns, progress)
    model = make_model(settings, folder, await forks.resolve(resolve_call(settings, folder)))
    return with_chat_template(model, template)


async def make_plan(settings: Settings, forks: ForkServer, progress: Progress) -> Plan:
    """Raises every problem that can be known before the weights are downloaded."""
    model = await read_model(settings, forks, progress)
    topology = make_topology(settings.layout, model.shape)
    progress("checking the device and the backend")
    spec = make_spec(settings, model, topology)
    findings = await forks.examine(spec, preload=True, fully=not are_all_there(model.folder))
    for note in *model.notes, *findings.notes:
        log.warning(note)
    if findings.problems:
        raise ConfigError(*findings.problems, *findings.faults)
    if findings.faults:
        raise Fault("\n".join(findings.faults))
    return Plan(settings, model, topology, findings.spec)


async def fetch_weights(plan: Plan, progress: Progress) -> None:
    settings = plan.settings
    progress("fetching the weights")
    folder = await fetch.fetch(settings, fetch.WEIGHT_FILES, progress)
    if folder != plan.model.folder:
        raise Fault(f"{settings.model} changed on the hub while it was being downloaded")
