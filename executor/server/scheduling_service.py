"""The Scheduling service: passes a gateway's bytes to the daemon's scheduler, and back, unread."""

import grpc

from executor.node.base import Node
from executor.scheduler_process import SchedulerProcess
from executor.server.service import Service
from executor.server.status_codes import Context, abort
from executor.tasks import background_tasks
from stepring.gateway.pipe import Pipe, over_socket
from stepring.v1 import scheduling_pb2_grpc
from stepring.v1.scheduling_pb2 import Piece


class SchedulingService(Service, scheduling_pb2_grpc.SchedulingServicer):
    def __init__(self, node: Node, scheduler: SchedulerProcess) -> None:
        super().__init__(node)
        self._scheduler = scheduler

    async def Attach(self, _: object, context: Context) -> None:  # type: ignore[override]
        lifecycle = (await self._master(context)).lifecycle
        if lifecycle.is_stopping:
            await abort(context, grpc.StatusCode.UNAVAILABLE, f"the daemon is {lifecycle}")
        try:
            end = self._scheduler.connect()
        except OSError as error:
            await abort(context, grpc.StatusCode.UNAVAILABLE, f"it has no scheduler: {error}")
        async with over_socket(end) as scheduler, background_tasks() as spawn:
            spawn(_pass_on_orders(context, scheduler))
            while data := await scheduler.read():
                await context.write(Piece(data=data))


async def _pass_on_orders(context: Context, scheduler: Pipe) -> None:
    while isinstance(piece := await context.read(), Piece):
        await scheduler.write(piece.data)
    await scheduler.end_writing()
