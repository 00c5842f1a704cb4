"""A gateway's side of one connection to a scheduler: sends orders, and hands out the answers."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from stepring import Output, StepringError
from stepring.gateway.pacing import Pacer
from stepring.gateway.pipe import PIECE_BYTES, Pipe, framed
from stepring.gateway.wire import read_error, read_output
from stepring.scheduler.output_queue import OutputQueue
from stepring.v1.scheduling_pb2 import Answer, Order, Report


class Outputs(OutputQueue):
    weights = ""  # of its first, which the later ones leave out


Reply = asyncio.Future[Answer | StepringError]


class Orders:
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._ids = itertools.count(1)
        # Each is made only as it leaves, since a request's choices share one prompt until then.
        self._unsent: dict[int, Callable[[], Order]] = {}
        self._has_unsent = asyncio.Event()
        self._outputs: dict[int, Outputs] = {}
        self._replies: dict[int, Reply] = {}
        self._readers = Pacer()
        self._is_leaving = False

    def __len__(self) -> int:
        return len(self._outputs) + len(self._replies)

    @contextmanager
    def streaming(self, make: Callable[[], Order]) -> Iterator[Outputs]:
        """Leaving the context aborts the job."""
        id_ = self._place(make)
        self._outputs[id_] = outputs = Outputs(self._readers.wake)
        try:
            yield outputs
        finally:
            if self._outputs.pop(id_, None):
                self._end(id_)

    @contextmanager
    def asking(self, make: Callable[[], Order], *, holds: bool = False) -> Iterator[Reply]:
        """For an order with one answer, which perhaps `holds` on to something until it is ended."""
        id_ = self._place(make)
        self._replies[id_] = reply = asyncio.get_running_loop().create_future()
        try:
            yield reply
        finally:
            del self._replies[id_]
            if holds or reply.cancelled() or not reply.done():
                self._end(id_)

    async def keep_sending(self) -> None:
        """Until `leave`."""
        while not self._is_leaving:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            while self._unsent:
                await self._pipe.write(self._take_unsent())
        await self._pipe.end_writing()

    def leave(self) -> None:
        self._is_leaving = True
        self._has_unsent.set()

    def deliver(self, report: Report) -> None:
        tokens, answers, taken = report.token_ids[:], iter(report.answers), 0
        for id_, count in zip(report.ids[:], report.token_counts[:], strict=True):
            if not count:
                self._deliver_answer(id_, Answer.FromString(next(answers)))
            elif outputs := self._outputs.get(id_):
                outputs.put(Output(tokens[taken : taken + count], [], None, outputs.weights))
            taken += count

    def fail_all(self, error: StepringError) -> None:
        for id_ in [*self._outputs, *self._replies]:
            if id_ in self._outputs:
                self._end(id_)
            self._fail(id_, StepringError(error.code, str(error), error.field))

    def _deliver_answer(self, id_: int, answer: Answer) -> None:
        if answer.HasField("failure"):
            self._fail(id_, read_error(answer.failure))
        elif outputs := self._outputs.get(id_):
            outputs.put(output := read_output(answer.output))
            outputs.weights = output.weights_fingerprint
            if output.finish_reason:
                del self._outputs[id_]
        elif (reply := self._replies.get(id_)) and not reply.done():
            reply.set_result(answer)

    def _fail(self, id_: int, error: StepringError) -> None:
        if outputs := self._outputs.pop(id_, None):
            outputs.put(error)
        elif (reply := self._replies.get(id_)) and not reply.done():
            reply.set_result(error)

    def _place(self, make: Callable[[], Order]) -> int:
        self._unsent[id_ := next(self._ids)] = make
        self._has_unsent.set()
        return id_

    def _end(self, id_: int) -> None:
        """So nothing piles up behind a scheduler that does not read."""
        if not self._unsent.pop(id_, None):
            self._unsent[id_] = lambda: Order(end=True)
            self._has_unsent.set()

    def _take_unsent(self) -> bytes:
        taken = bytearray()
        while self._unsent and len(taken) < PIECE_BYTES:
            make = self._unsent.pop(id_ := next(iter(self._unsent)))
            try:
                order = make()
            except ValueError as error:  # a number or a text that the message cannot hold
                message = f"the request cannot be sent to a daemon: {error}"
                self._fail(id_, StepringError(grpc.StatusCode.INVALID_ARGUMENT, message))
            else:
                order.id = id_
                taken += framed(order)
        return bytes(taken)
