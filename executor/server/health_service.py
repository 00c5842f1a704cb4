"""gRPC's standard health service, for readiness and liveness."""

from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from executor.node.base import Node
from executor.server.executor_service import EXECUTOR
from executor.server.status_codes import Context
from stepring.v1 import executor_pb2 as pb


class HealthService(health_pb2_grpc.HealthServicer):
    """Reads the lifecycle itself, so that it can never lag behind status."""

    def __init__(self, node: Node) -> None:
        self._lifecycle = node.lifecycle
        self._node = node

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        response = self._health(request.service, self._lifecycle.now)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            message = "ask for 'readiness', 'any-group' or 'liveness'"
            await context.abort(grpc.StatusCode.NOT_FOUND, message)
        return response

    async def Watch(
        self, request: HealthCheckRequest, context: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        last = None
        async for event in self._lifecycle.events():
            if (response := self._health(request.service, event)) != last:
                yield (last := response)

    def _health(self, service: str, event: pb.Event) -> HealthCheckResponse:
        if service in ("", "readiness", EXECUTOR):
            serving = event.state == pb.STATE_READY
        elif service == "any-group":
            # A slave without its master names no group, and has none that serves.
            serving = event.state == pb.STATE_READY or (
                0 < len(event.recovering_groups) < self._node.dp_groups
            )
        elif service == "liveness":
            serving = event.state != pb.STATE_FAILED
        else:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
