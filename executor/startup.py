"""From started workers to a loaded model: check, download, load, agree on KV, allocate."""

from collections.abc import Callable

from executor import hub
from executor.errors import ConfigError, Fault
from executor.lane import CallError
from executor.logs import log
from executor.model import Model, read_model
from executor.plan import make_info, make_spec, merge_capacity
from executor.pool import Pool
from executor.settings import Settings
from executor.topology import make_topology
from stepring.v1.executor_pb2 import CODE_DEADLINE_EXCEEDED, Info
from stepring.v1.worker_pb2 import Call, Failure, Findings, Reply

Progress = Callable[[str], object]


async def inspect(settings: Settings, pool: Pool, progress: Progress) -> tuple[Model, Findings]:
    """Asks the workers whether the settings can work, before any weights are downloaded."""
    progress(f"reading the config of {settings.model}")
    folder = await hub.fetch(settings.model, hub.CONFIG_FILES, settings.load_timeout, progress)
    model = read_model(folder, settings.max_model_len)
    progress("checking the device and the backend")
    spec = make_spec(settings, model, make_topology(settings.layout, model.shape))
    replies = await _call(pool, Call(check=spec), settings)
    return model, Findings(
        spec=replies[0].findings.spec,
        problems=dict.fromkeys(each for reply in replies for each in reply.findings.problems),
        notes=dict.fromkeys(each for reply in replies for each in reply.findings.notes),
    )


async def start(settings: Settings, pool: Pool, progress: Progress) -> tuple[Model, Info]:
    _, findings = await inspect(settings, pool, progress)
    for note in findings.notes:
        log.warning(note)
    if findings.problems:
        raise ConfigError(*findings.problems)

    progress("fetching the weights")
    folder = await hub.fetch(settings.model, hub.ALL_FILES, settings.load_timeout, progress)
    model, spec = read_model(folder, settings.max_model_len), findings.spec
    spec.model_dir, spec.rendezvous = str(folder), pool.rendezvous

    progress(f"loading the weights ({spec.backend} backend, {spec.device}, {spec.dtype})")
    replies = await _call(pool, Call(load=spec), settings)
    room = merge_capacity([reply.capacity for reply in replies])
    progress(f"making {room.device_blocks} KV blocks of {room.block_size} tokens, and warming up")
    replies = await _call(pool, Call(allocate=room), settings)
    kv = merge_capacity([reply.capacity for reply in replies])
    return model, make_info(settings.model, model, spec, kv)


async def _call(pool: Pool, call: Call, settings: Settings) -> list[Reply]:
    try:
        return await pool.steps.call(call, settings.load_timeout)
    except CallError as error:
        if error.kind == Failure.KIND_CONFIG:
            raise ConfigError(str(error)) from None
        remedy = "; raise --load-timeout" if error.code == CODE_DEADLINE_EXCEEDED else ""
        raise Fault(f"{error}{remedy}") from None
