"""The Layerwise service, by which an edge pairs with its cloud."""

import grpc

from executor.layerwise.cloud import Cloud
from executor.server.service import Service
from executor.server.status_codes import Context, abort, until_it_ends
from stepring.v1.layerwise_pb2_grpc import LayerwiseServicer


class LayerwiseService(Service, LayerwiseServicer):
    async def Pair(self, request_iterator: object, context: Context) -> None:  # type: ignore[override]
        cloud = await self._master(context)
        if not isinstance(cloud, Cloud):
            message = f"its role is {cloud.settings.role}; start it with --role cloud"
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, message)
        instance = await self._instance(context)
        await until_it_ends(cloud.serve_edge(context, context.peer(), instance), context)
