"""The gRPC server's socket, its transport settings and its services."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from executor.config.settings import Settings
from executor.errors import Fault, fault_for
from executor.grammars.compiler import GrammarCompiler
from executor.logs import log
from executor.node.base import Node
from executor.scheduler_process import SchedulerProcess
from executor.server.admin_service import AdminService
from executor.server.cluster_service import ClusterService
from executor.server.executor_service import ExecutorService
from executor.server.health_service import HealthService
from executor.server.layerwise_service import LayerwiseService
from executor.server.lora_service import LoraService
from executor.server.private_socket import private_socket
from executor.server.profiler_service import ProfilerService
from executor.server.scheduling_service import SchedulingService
from executor.server.transfer_service import KvPeerService, KvTransferService
from stepring import StepringError
from stepring.channel import MAX_MESSAGE_BYTES
from stepring.v1.cluster_pb2_grpc import add_ClusterServicer_to_server
from stepring.v1.executor_pb2_grpc import add_AdminServicer_to_server
from stepring.v1.layerwise_pb2_grpc import add_LayerwiseServicer_to_server
from stepring.v1.lora_pb2_grpc import add_LoraServicer_to_server
from stepring.v1.peer_pb2_grpc import add_KvPeerServicer_to_server
from stepring.v1.profile_pb2_grpc import add_ProfilerServicer_to_server
from stepring.v1.scheduling_pb2_grpc import add_SchedulingServicer_to_server
from stepring.v1.transfer_pb2_grpc import add_KvTransferServicer_to_server

# Time for the last answers to leave. Health watches never end, so they are cut after it.
STOP_GRACE = 1.0
MAX_CALLS = 4096
REFLECTED = ("Executor", "Admin", "Cluster", "Lora", "KvTransfer", "Layerwise", "Profiler")


@asynccontextmanager
async def listening(settings: Settings, node: Node) -> AsyncIterator[None]:
    keepalive_ms = int(settings.keepalive * 1000)
    options = {
        # By default a second daemon would share the port, and each would get half the calls.
        "grpc.so_reuseport": 0,
        "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
        "grpc.keepalive_time_ms": keepalive_ms,
        "grpc.keepalive_timeout_ms": keepalive_ms,
        "grpc.http2.ping_timeout_ms": keepalive_ms,
        "grpc.http2.max_pings_without_data": 0,
        # A long prefill sends no data, and a client may ping through it as often as it likes.
        "grpc.http2.min_ping_interval_without_data_ms": 0,
        "grpc.http2.max_ping_strikes": 0,
    }
    server = grpc.aio.server(options=list(options.items()), maximum_concurrent_rpcs=MAX_CALLS)
    with private_socket(server) as own_socket:
        grammars = GrammarCompiler()
        scheduler = SchedulerProcess(own_socket, node.lifecycle, settings.freeze_timeout)
        _add_services(server, node, grammars, scheduler)
        await _start(server, settings)
        try:
            async with grammars.running(), scheduler.running():
                yield
        finally:
            await server.stop(STOP_GRACE)


async def _start(server: grpc.aio.Server, settings: Settings) -> None:
    address = settings.address
    address.ensure_free()
    try:
        if tls := settings.tls:
            port = server.add_secure_port(str(address), tls.server_credentials())
        else:
            port = server.add_insecure_port(str(address))
    except StepringError as error:
        raise fault_for(error)(str(error)) from None
    except RuntimeError:
        raise Fault(f"cannot listen on {address}; choose another --listen") from None
    await server.start()
    log.info("listening", address=str(replace(address, port=port)), mutual_tls=bool(tls))


def _add_services(
    server: grpc.aio.Server, node: Node, grammars: GrammarCompiler, scheduler: SchedulerProcess
) -> None:
    server.add_generic_rpc_handlers([ExecutorService(node, grammars).handler()])
    add_AdminServicer_to_server(AdminService(node), server)
    add_ClusterServicer_to_server(ClusterService(node), server)
    add_KvTransferServicer_to_server(KvTransferService(node), server)
    add_KvPeerServicer_to_server(KvPeerService(node), server)
    add_LayerwiseServicer_to_server(LayerwiseService(node), server)
    add_LoraServicer_to_server(LoraService(node), server)
    add_ProfilerServicer_to_server(ProfilerService(node), server)
    add_SchedulingServicer_to_server(SchedulingService(node, scheduler), server)
    health_pb2_grpc.add_HealthServicer_to_server(HealthService(node), server)
    own = [f"stepring.v1.{name}" for name in REFLECTED]
    reflection.enable_server_reflection(
        [*own, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
