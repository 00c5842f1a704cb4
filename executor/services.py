"""The gRPC services: thin, and the one place where errors become statuses."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from executor.errors import ConfigError
from executor.lifecycle import Lifecycle
from executor.model import Model, read_tokenizer
from executor.node import Node
from executor.stream import Stream, StreamEnd
from stepring.v1 import executor_pb2 as pb
from stepring.v1 import executor_pb2_grpc

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

EXECUTOR, ADMIN = "stepring.v1.Executor", "stepring.v1.Admin"
# The text travels in a header, and clients refuse headers past 8 KiB.
MAX_STATUS_TEXT = 600


class ExecutorService:
    def __init__(self, node: Node) -> None:
        self._node = node

    def handler(self) -> grpc.GenericRpcHandler:
        """By hand, since the generated one would turn Run's bytes into messages and back."""
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "GetInfo": grpc.unary_unary_rpc_method_handler(
                self.get_info, response_serializer=pb.Info.SerializeToString
            ),
            "GetTokenizer": grpc.unary_unary_rpc_method_handler(
                self.get_tokenizer, response_serializer=pb.Tokenizer.SerializeToString
            ),
            "Run": grpc.stream_stream_rpc_method_handler(self.run),
        }
        return grpc.method_handlers_generic_handler(EXECUTOR, methods)

    async def get_info(self, _: bytes, context: Context) -> pb.Info:
        return (await self._loaded(context))[1]

    async def get_tokenizer(self, _: bytes, context: Context) -> pb.Tokenizer:
        model, _info = await self._loaded(context)
        try:
            return await asyncio.to_thread(read_tokenizer, model.folder)
        except ConfigError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error)[:MAX_STATUS_TEXT])

    async def run(self, _: object, context: Context) -> None:
        _model, info = await self._loaded(context)
        stream = Stream(context, self._node.lifecycle, info.limits.max_steps_in_flight)
        try:
            await stream.serve(self._node.groups)
        except StreamEnd as end:
            if end.code != grpc.StatusCode.OK:
                await context.abort(end.code, str(end)[:MAX_STATUS_TEXT])

    async def _loaded(self, context: Context) -> tuple[Model, pb.Info]:
        if self._node.loaded is None:
            message = f"the daemon is {self._node.lifecycle}"
            await context.abort(grpc.StatusCode.UNAVAILABLE, message[:MAX_STATUS_TEXT])
        return self._node.loaded


class AdminService(executor_pb2_grpc.AdminServicer):
    def __init__(self, node: Node) -> None:
        self._node = node

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.Status:
        return self._node.status()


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
        async for state in self._lifecycle.changes():
            if (response := _health(request.service, state)) != last:
                yield (last := response)


def _health(service: str, state: pb.State.ValueType) -> HealthCheckResponse:
    if service in ("", "readiness", EXECUTOR):
        serving = state == pb.STATE_READY
    elif service == "liveness":
        serving = state != pb.STATE_FAILED
    else:
        return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
    return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")


def add_services(server: grpc.aio.Server, node: Node) -> None:
    server.add_generic_rpc_handlers([ExecutorService(node).handler()])
    executor_pb2_grpc.add_AdminServicer_to_server(AdminService(node), server)
    health_pb2_grpc.add_HealthServicer_to_server(HealthService(node.lifecycle), server)
    names = (EXECUTOR, ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
