"""The Lora service."""

from collections.abc import Awaitable

import grpc

from executor.dispatch.lane import CallError
from executor.lora import Adapters, Refused
from executor.server.service import Service
from executor.server.status_codes import Context, abort, abort_with
from stepring.v1 import lora_pb2 as pb
from stepring.v1 import lora_pb2_grpc


class LoraService(Service, lora_pb2_grpc.LoraServicer):
    async def Load(self, request: pb.LoadLoraRequest, context: Context) -> pb.LoraResult:
        adapters = await self._adapters(context)
        if self._node.lifecycle.is_stopping:
            await abort(
                context, grpc.StatusCode.UNAVAILABLE, f"the daemon is {self._node.lifecycle}"
            )
        return await _result("loaded", adapters.load(request.name, request.path), context)

    async def Unload(self, request: pb.UnloadLoraRequest, context: Context) -> pb.LoraResult:
        adapters = await self._adapters(context)
        return await _result("unloaded", adapters.unload(request.name, request.force), context)

    async def List(self, request: pb.ListLorasRequest, context: Context) -> pb.LoraList:
        return (await self._adapters(context)).listing()

    async def _adapters(self, context: Context) -> Adapters:
        instance = await self._instance(context)
        return instance.adapters


async def _result(done: str, job: Awaitable[pb.LoraAdapter], context: Context) -> pb.LoraResult:
    try:
        adapter = await job
    except Refused as refused:
        return pb.LoraResult(outcome=refused.outcome, message=str(refused))
    except CallError as error:
        await abort_with(context, error)
    message = f"{done} {adapter.name!r}: rank {adapter.rank}, digest {adapter.digest[:12]}"
    return pb.LoraResult(outcome=pb.LORA_OUTCOME_DONE, message=message, adapter=adapter)
