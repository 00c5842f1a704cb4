"""gRPC's standard health service, for readiness and liveness."""

from collections.abc import AsyncIterator

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from executor.lifecycle import Lifecycle
from executor.server.executor_service import EXECUTOR
from executor.server.status_codes import Context
from stepring.v1 import executor_pb2 as pb


class HealthService(health_pb2_grpc.HealthServicer):
    """Reads the lifecycle itself, so that it can never lag behind status."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        response = _health(request.service, self._lifecycle.state)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "ask for 'readiness' or 'liveness'")
        return response

    async def Watch(
        self, request: HealthCheckRequest, context: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        last = None
        async for event in self._lifecycle.events():
            if (response := _health(request.service, event.state)) != last:
                yield (last := response)


def _health(service: str, state: pb.State.ValueType) -> HealthCheckResponse:
    if service in ("", "readiness", EXECUTOR):
        serving = state == pb.STATE_READY
    elif service == "liveness":
        serving = state != pb.STATE_FAILED
    else:
        return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
    return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
