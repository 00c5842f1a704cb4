"""The Admin service: status, events, the deep probe, the recovery commands and new weights."""

from collections.abc import AsyncIterator

import grpc

from executor.dispatch.lane import CallError
from executor.recovery.commands import ALLOWED_IN, WrongState
from executor.server.service import Service
from executor.server.status_codes import Context, abort, abort_with
from stepring.v1 import executor_pb2 as pb
from stepring.v1 import executor_pb2_grpc


class AdminService(Service, executor_pb2_grpc.AdminServicer):
    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.Status:
        return self._node.status()

    async def WatchEvents(
        self, request: pb.WatchEventsRequest, context: Context
    ) -> AsyncIterator[pb.Event]:
        async for event in self._node.lifecycle.events():
            yield event

    async def Probe(self, request: pb.ProbeRequest, context: Context) -> pb.ProbeResponse:
        instance = await self._instance(context)
        try:
            await instance.commands.probe()
        except CallError as error:
            await abort(context, grpc.StatusCode.UNAVAILABLE, error)
        return pb.ProbeResponse()

    async def Recover(self, request: pb.RecoverRequest, context: Context) -> pb.RecoverResponse:
        if request.command not in ALLOWED_IN:
            message = f"command: {request.command} is not a RecoveryCommand"
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, message)
        instance = await self._instance(context, grpc.StatusCode.FAILED_PRECONDITION)
        try:
            return await instance.commands.run(request.command)
        except WrongState as error:
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, error)

    async def UpdateWeights(
        self, request: pb.UpdateWeightsRequest, context: Context
    ) -> pb.UpdateWeightsResponse:
        instance = await self._instance(context, grpc.StatusCode.FAILED_PRECONDITION)
        try:
            return await instance.updates.update(request)
        except CallError as error:
            await abort_with(context, error)
