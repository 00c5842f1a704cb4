"""The one way from an error to a gRPC status."""

from collections.abc import Awaitable
from typing import Any, NoReturn, TypeAlias, TypeVar

import grpc

from executor.dispatch.lane import CallError
from executor.errors import StreamEnd
from stepring.errors import StepringError

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Result = TypeVar("Result")

# The text travels percent-encoded in a header, and clients refuse headers past 8 KiB.
MAX_STATUS_BYTES = 2000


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
