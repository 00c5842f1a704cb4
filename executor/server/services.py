"""The gRPC services that every daemon has, and the list of all that it offers."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection

from executor.dispatch.lane import CallError
from executor.errors import ConfigError
from executor.layerwise.cloud import LAYERWISE, LayerwiseService
from executor.lifecycle import Lifecycle
from executor.model.config import read_tokenizer
from executor.node.base import Node
from executor.recovery.commands import ALLOWED_IN, WrongState
from executor.server.lora_service import LORA, LoraService
from executor.server.profiler_service import PROFILER, ProfilerService
from executor.server.status_codes import Context, abort, loaded, master_of, until_it_ends
from executor.server.step_stream import StepStream, read_open
from executor.server.transfer_service import KV_TRANSFER, add_transfer_services
from stepring.v1 import cluster_pb2_grpc, executor_pb2_grpc
from stepring.v1 import executor_pb2 as pb
from stepring.v1.layerwise_pb2_grpc import add_LayerwiseServicer_to_server
from stepring.v1.lora_pb2_grpc import add_LoraServicer_to_server
from stepring.v1.profile_pb2_grpc import add_ProfilerServicer_to_server

EXECUTOR, ADMIN, CLUSTER = (f"stepring.v1.{name}" for name in ("Executor", "Admin", "Cluster"))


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
        return (await loaded(self._node, context))[2]

    async def get_tokenizer(self, _: bytes, context: Context) -> pb.Tokenizer:
        _master, model, _info = await loaded(self._node, context)
        try:
            return await asyncio.to_thread(read_tokenizer, model.folder)
        except ConfigError as error:
            await abort(context, grpc.StatusCode.NOT_FOUND, error)

    async def run(self, _: object, context: Context) -> None:
        # First, since gRPC's client hides a refusal that overtakes its own write.
        opening = await until_it_ends(read_open(context), context)
        if opening is None:
            return
        master, _model, info = await loaded(self._node, context)
        if info.role == pb.ROLE_CLOUD:
            message = "this is a layerwise cloud, which takes steps only from its edge; call that"
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, message)
        stream = StepStream(context, master.lifecycle, info.limits.max_steps_in_flight)
        await until_it_ends(stream.serve(opening, master.groups), context)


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
        master, *_ = await loaded(self._node, context)
        try:
            await master.commands.probe()
        except CallError as error:
            await abort(context, grpc.StatusCode.UNAVAILABLE, error)
        return pb.ProbeResponse()

    async def Recover(self, request: pb.RecoverRequest, context: Context) -> pb.RecoverResponse:
        if request.command not in ALLOWED_IN:
            message = f"command: {request.command} is not a RecoveryCommand"
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, message)
        master, *_ = await loaded(self._node, context, grpc.StatusCode.FAILED_PRECONDITION)
        try:
            return await master.commands.run(request.command)
        except WrongState as error:
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, error)


class ClusterService(cluster_pb2_grpc.ClusterServicer):
    def __init__(self, node: Node) -> None:
        self._node = node

    async def Join(self, request_iterator: object, context: Context) -> None:  # type: ignore[override]
        master = await master_of(self._node, context)
        await until_it_ends(master.membership.serve(context), context)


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


def add_services(server: grpc.aio.Server, node: Node) -> None:
    server.add_generic_rpc_handlers([ExecutorService(node).handler()])
    executor_pb2_grpc.add_AdminServicer_to_server(AdminService(node), server)
    cluster_pb2_grpc.add_ClusterServicer_to_server(ClusterService(node), server)
    add_transfer_services(server, node)
    add_LayerwiseServicer_to_server(LayerwiseService(node), server)
    add_LoraServicer_to_server(LoraService(node), server)
    add_ProfilerServicer_to_server(ProfilerService(node), server)
    health_pb2_grpc.add_HealthServicer_to_server(HealthService(node.lifecycle), server)
    own = EXECUTOR, ADMIN, CLUSTER, LORA, KV_TRANSFER, LAYERWISE, PROFILER
    names = (*own, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
