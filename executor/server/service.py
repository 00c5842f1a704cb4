"""What every service starts from: the node, and a refusal while it cannot answer."""

import grpc

from executor.node.base import Node
from executor.node.master import Instance, Master
from executor.server.status_codes import Context, abort


class Service:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def _master(self, context: Context) -> Master:
        node = self._node
        if not isinstance(node, Master):
            own, master = node.settings.node_rank, node.settings.master
            message = f"this is node {own}, a slave; call the master at {master}"
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, message)
        return node

    async def _instance(
        self, context: Context, until_loaded: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE
    ) -> Instance:
        master = await self._master(context)
        if master.instance is None:
            await abort(context, until_loaded, f"the daemon is {master.lifecycle}")
        return master.instance
