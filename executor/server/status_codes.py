"""What every gRPC service needs: the master to ask, and the way from an error to a status."""

from collections.abc import Awaitable
from typing import Any, NoReturn, TypeAlias, TypeVar

import grpc

from executor.dispatch.lane import CallError
from executor.errors import StreamEnd
from executor.model.config import Model
from executor.node.base import Node
from executor.node.master import Master
from stepring.errors import StepringError
from stepring.v1 import executor_pb2 as pb

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Result = TypeVar("Result")

# The text travels percent-encoded in a header, and clients refuse headers past 8 KiB.
MAX_STATUS_BYTES = 2000


async def master_of(node: Node, context: Context) -> Master:
    if not isinstance(node, Master):
        own, master = node.settings.node_rank, node.settings.master
        message = f"this is node {own}, a slave; call the master at {master}"
        await abort(context, grpc.StatusCode.FAILED_PRECONDITION, message)
    return node


async def loaded(
    node: Node, context: Context, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE
) -> tuple[Master, Model, pb.Info]:
    master = await master_of(node, context)
    if master.loaded is None:
        await abort(context, code, f"the daemon is {master.lifecycle}")
    return master, *master.loaded


async def until_it_ends(stream: Awaitable[Result], context: Context) -> Result | None:
    try:
        return await stream
    except StreamEnd as end:
        if end.code != grpc.StatusCode.OK:
            await abort(context, end.code, end)
        return None


async def abort(context: Context, code: grpc.StatusCode, why: object) -> NoReturn:
    text = str(why).encode(errors="replace")[:MAX_STATUS_BYTES].decode(errors="ignore")
    await context.abort(code, text)


async def abort_with(context: Context, error: CallError) -> NoReturn:
    await abort(context, StepringError.from_proto(error.as_proto()).code, error)
