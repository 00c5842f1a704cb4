"""The gRPC services: thin, and the one place where errors become statuses."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from typing import Any, NoReturn, TypeAlias

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from executor.commands import ALLOWED_IN, WrongState
from executor.errors import ConfigError, StreamEnd
from executor.lane import CallError
from executor.lifecycle import Lifecycle
from executor.master import Master
from executor.model import Model, read_tokenizer
from executor.node import Node
from executor.stream import Stream
from stepring.v1 import cluster_pb2_grpc, executor_pb2_grpc
from stepring.v1 import executor_pb2 as pb

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

EXECUTOR, ADMIN, CLUSTER = (f"stepring.v1.{name}" for name in ("Executor", "Admin", "Cluster"))
# The text travels percent-encoded in a header, and clients refuse headers past 8 KiB.
MAX_STATUS_BYTES = 2000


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
        return (await _loaded(self._node, context))[2]

    async def get_tokenizer(self, _: bytes, context: Context) -> pb.Tokenizer:
        _master, model, _info = await _loaded(self._node, context)
        try:
            return await asyncio.to_thread(read_tokenizer, model.folder)
        except ConfigError as error:
            await _abort(context, grpc.StatusCode.NOT_FOUND, error)

    async def run(self, _: object, context: Context) -> None:
        master, _model, info = await _loaded(self._node, context)
        stream = Stream(context, master.lifecycle, info.limits.max_steps_in_flight)
        await _until_it_ends(stream.serve(master.groups), context)


class AdminService(executor_pb2_grpc.AdminServicer):
    def __init__(self, node: Node) -> None:
        self._node = node

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.Status:
        return self._node.status()

    async def WatchEvents(
        self, request: pb.WatchEventsRequest, context: Context
    ) -> AsyncIterator[pb.Event]:
        async for event in self._node.lifecycle.events():
            yield event

    async def Probe(self, request: pb.ProbeRequest, context: Context) -> pb.ProbeResponse:
        master, *_ = await _loaded(self._node, context)
        try:
            await master.commands.probe()
        except CallError as error:
            await _abort(context, grpc.StatusCode.UNAVAILABLE, error)
        return pb.ProbeResponse()

    async def Recover(self, request: pb.RecoverRequest, context: Context) -> pb.RecoverResponse:
        if request.command not in ALLOWED_IN:
            message = f"command: {request.command} is not a RecoveryCommand"
            await _abort(context, grpc.StatusCode.INVALID_ARGUMENT, message)
        master, *_ = await _loaded(self._node, context, grpc.StatusCode.FAILED_PRECONDITION)
        try:
            return await master.commands.run(request.command)
        except WrongState as error:
            await _abort(context, grpc.StatusCode.FAILED_PRECONDITION, error)


class ClusterService(cluster_pb2_grpc.ClusterServicer):
    def __init__(self, node: Node) -> None:
        self._node = node

    async def Join(self, request_iterator: object, context: Context) -> None:  # type: ignore[override]
        master = await _master(self._node, context)
        await _until_it_ends(master.roster.serve(context), context)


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


async def _master(node: Node, context: Context) -> Master:
    if not isinstance(node, Master):
        own, master = node.settings.node_rank, node.settings.master
        message = f"this is node {own}, a slave; call the master at {master}"
        await _abort(context, grpc.StatusCode.FAILED_PRECONDITION, message)
    return node


async def _loaded(
    node: Node, context: Context, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE
) -> tuple[Master, Model, pb.Info]:
    master = await _master(node, context)
    if master.loaded is None:
        await _abort(context, code, f"the daemon is {master.lifecycle}")
    return master, *master.loaded


async def _until_it_ends(stream: Awaitable[None], context: Context) -> None:
    try:
        await stream
    except StreamEnd as end:
        if end.code != grpc.StatusCode.OK:
            await _abort(context, end.code, end)


async def _abort(context: Context, code: grpc.StatusCode, why: object) -> NoReturn:
    text = str(why).encode(errors="replace")[:MAX_STATUS_BYTES].decode(errors="ignore")
    await context.abort(code, text)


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
    cluster_pb2_grpc.add_ClusterServicer_to_server(ClusterService(node), server)
    health_pb2_grpc.add_HealthServicer_to_server(HealthService(node.lifecycle), server)
    names = (EXECUTOR, ADMIN, CLUSTER, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
