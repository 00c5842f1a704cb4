"""Has a `Remote` ask again as soon as Ray has a new replica behind it.

Polling would keep Ray from scaling to zero, so this listens to Serve's controller as Ray's own
routers do. No other file uses Ray's private parts.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection, Mapping, Sequence

from ray import serve
from ray.exceptions import RayError
from ray.serve._private.common import DeploymentID
from ray.serve._private.long_poll import LongPollNamespace
from ray.serve.context import _get_global_client

from stepring.ray.remote import Remote

RETRY_SECONDS = 1.0

log = logging.getLogger("ray.serve")


async def follow(remotes: Sequence[Remote]) -> None:
    """Where each is a deployment of daemons."""
    await _follow({remote.address: remote for remote in remotes})


async def follow_through(proxy: Remote) -> None:
    """The application's other deployments are the proxy's, or lie behind it."""
    own = serve.get_replica_context()
    application = (await asyncio.to_thread(serve.status)).applications[own.app_name]
    await _follow(dict.fromkeys(application.deployments.keys() - {own.deployment}, proxy))


async def _follow(by_deployment: Mapping[str, Remote]) -> None:
    async for names in _with_new_replicas(by_deployment):
        await asyncio.gather(*(each.refresh() for each in {by_deployment[name] for name in names}))


async def _with_new_replicas(deployments: Collection[str]) -> AsyncIterator[list[str]]:
    application = serve.get_replica_context().app_name
    keys = {
        (LongPollNamespace.DEPLOYMENT_TARGETS, DeploymentID(name, application)): name
        for name in deployments
    }
    seen = dict.fromkeys(keys, -1)
    replicas: dict[str, set[object]] = {name: set() for name in deployments}
    controller = (await asyncio.to_thread(_get_global_client))._controller
    while True:
        try:
            updates = await controller.listen_for_change.remote(seen)
        except RayError as error:
            log.warning("cannot hear of new replicas: %s", type(error).__name__)
            await asyncio.sleep(RETRY_SECONDS)
            continue
        grown = []
        for key, update in updates.items() if isinstance(updates, dict) else ():  # or a timeout
            now = {each.replica_id for each in update.object_snapshot.running_replicas}
            if now - replicas[name := keys[key]]:
                grown.append(name)
            seen[key], replicas[name] = update.snapshot_id, now
        yield grown
