"""One scheduler's step stream: requests go to its group in order, and answers come back in order.

Requests and results pass as the bytes that they came in. Nothing here looks at a sequence.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import TypeAlias

import grpc
from google.protobuf.message import DecodeError

from executor.dispatch.dp_group import DpGroup
from executor.dispatch.lane import CallError
from executor.errors import StreamEnd
from executor.lifecycle import Lifecycle
from executor.tasks import background_tasks
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Reply

OPEN_TIMEOUT = 10.0
MAX_NAME = 200
UPDATING = "the daemon is replacing its weights; open a stream again once it has"

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
Answer = tuple[int, asyncio.Future[Reply]]


class StepStream:
    def __init__(self, context: Context, lifecycle: Lifecycle, window: int) -> None:
        self._context = context
        self._lifecycle = lifecycle
        self._window = asyncio.Semaphore(window)
        self._answers: asyncio.Queue[Answer | StreamEnd] = asyncio.Queue(window + 3)

    async def serve(self, request: pb.RunRequest, groups: Sequence[DpGroup], info: pb.Info) -> None:
        """Ends by raising StreamEnd, or by being cancelled when the scheduler goes away."""
        group = self._choose(groups, request.open.dp_group)
        name = "".join(filter(str.isprintable, request.open.scheduler[:MAX_NAME])) or "unnamed"
        peer = self._context.peer()
        with group.lease(name if peer == "unix:" else f"{name} at {peer}"):
            opened = pb.RunResponse(weights_fingerprint=info.model.weights_fingerprint)
            await self._write(group, request.id, opened.SerializeToString())
            async with background_tasks() as spawn:
                spawn(self._submit_requests(group))
                spawn(self._end_with_the_daemon(group))
                spawn(self._end_for_new_weights(group))
                await self._write_answers(group)

    def _choose(self, groups: Sequence[DpGroup], index: int) -> DpGroup:
        if index >= len(groups):
            message = f"dp_group: {index} is out of range: there are {len(groups)}"
            raise StreamEnd(grpc.StatusCode.INVALID_ARGUMENT, message)
        if groups[index].state != pb.STATE_READY:
            raise StreamEnd(grpc.StatusCode.UNAVAILABLE, f"the daemon is {self._lifecycle}")
        if self._lifecycle.now.weights_update:
            raise StreamEnd(grpc.StatusCode.UNAVAILABLE, UPDATING)
        if holder := groups[index].holder:
            message = f"DP group {index} takes one scheduler at a time, and is held by {holder}"
            raise StreamEnd(grpc.StatusCode.ALREADY_EXISTS, message)
        return groups[index]

    async def _submit_requests(self, group: DpGroup) -> None:
        try:
            while True:
                await self._window.acquire()
                request, raw = await _read(self._context)
                try:
                    answer = group.submit(request, raw)
                except CallError as refusal:
                    answer = asyncio.Future()
                    answer.set_exception(refusal)
                    answer.exception()  # the scheduler may go before its turn comes
                self._answers.put_nowait((request.id, answer))
        except StreamEnd as end:
            self._answers.put_nowait(end)

    async def _write_answers(self, group: DpGroup) -> None:
        while not isinstance(item := await self._answers.get(), StreamEnd):
            request_id, answer = item
            try:
                reply = await answer
                outcome = reply.run
            except CallError as error:
                outcome = pb.RunResponse(error=error.as_proto()).SerializeToString()
            await self._write(group, request_id, outcome)
            self._window.release()
        raise item

    async def _write(self, group: DpGroup, request_id: int, outcome: bytes) -> None:
        # Two serialized messages in a row parse as their merge.
        header = pb.RunResponse(id=request_id, epoch=group.epoch, state=group.state)
        if self._lifecycle.now.weights_update:
            header.weights_update = True
            if header.state == pb.STATE_READY:
                header.state = pb.STATE_DRAINING
        group.answered_at = time.monotonic()
        await self._context.write(header.SerializeToString() + outcome)

    async def _end_with_the_daemon(self, group: DpGroup) -> None:
        await group.drained()
        message = f"the daemon is {self._lifecycle}"
        self._answers.put_nowait(StreamEnd(grpc.StatusCode.UNAVAILABLE, message))

    async def _end_for_new_weights(self, group: DpGroup) -> None:
        await group.drained_for_weights()
        self._answers.put_nowait(StreamEnd(grpc.StatusCode.UNAVAILABLE, UPDATING))


async def _read(context: Context) -> tuple[pb.RunRequest, bytes]:
    raw = await context.read()
    if not isinstance(raw, bytes):
        raise StreamEnd(grpc.StatusCode.OK)
    try:
        return pb.RunRequest.FromString(raw), raw
    except DecodeError:
        raise StreamEnd(grpc.StatusCode.INVALID_ARGUMENT, "not a valid RunRequest") from None


async def read_open(context: Context) -> pb.RunRequest:
    try:
        request, _ = await asyncio.wait_for(_read(context), OPEN_TIMEOUT)
    except TimeoutError:
        message = f"no Open came within {OPEN_TIMEOUT:g} s"
        raise StreamEnd(grpc.StatusCode.DEADLINE_EXCEEDED, message) from None
    if not request.HasField("open"):
        raise StreamEnd(grpc.StatusCode.INVALID_ARGUMENT, "the first request must be an Open")
    return request
