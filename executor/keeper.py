"""Answers the keeper lane: the calls about a worker that the worker cannot answer itself."""

import asyncio
import signal
from collections import defaultdict

from executor.logs import log
from executor.pool import Listener, Pool
from executor.tasks import Spawn
from executor.topology import Seat
from executor.worker import Worker
from stepring.v1.worker_pb2 import Call, Failure, Reply


class Keeper:
    """One handler for each of the lane's fields in `Call.body`, under that field's name."""

    def __init__(self, pool: Pool, listener: Listener, spawn: Spawn) -> None:
        self._pool = pool
        self._listener = listener
        self._spawn = spawn
        self._starting: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    def post(self, mesh: int, lane: str, call: bytes) -> None:
        """Takes every lane, and passes the others on to the workers."""
        if lane != "keeper":
            self._pool.post(mesh, lane, call)
            return
        for seat in self._pool.seats[mesh]:
            self._spawn(self._answer(mesh, seat, Call.FromString(call)))

    async def kill(self, call: Call, seat: Seat) -> Reply:
        if seat.rank in call.kill.ranks:
            async with self._starting[seat.rank]:
                if worker := self._living(seat):
                    worker.process.signal(signal.SIGKILL)
                    await worker.gone.wait()
        return Reply()

    async def kill_frozen(self, call: Call, seat: Seat) -> Reply:
        if (worker := self._living(seat)) and worker.is_frozen:
            log.warning("replacing a worker", rank=seat.rank, reason="a signal has stopped it")
            worker.process.signal(signal.SIGKILL)
        return Reply()

    async def start(self, call: Call, seat: Seat) -> Reply:
        async with self._starting[seat.rank]:
            if not self._living(seat):
                await self._pool.start(seat)
        return Reply()

    async def diagnose(self, call: Call, seat: Seat) -> Reply:
        if worker := self._living(seat):
            return Reply(report=await worker.report())
        return Reply(failure=Failure(message="it is dead"))

    def _living(self, seat: Seat) -> Worker | None:
        worker = self._pool.workers.get(seat.rank)
        return worker if worker and not worker.gone.is_set() else None

    async def _answer(self, mesh: int, seat: Seat, call: Call) -> None:
        try:
            async with asyncio.timeout(call.timeout):
                reply: Reply = await getattr(self, call.WhichOneof("body") or "")(call, seat)
        except TimeoutError:
            return  # the master's own clock reports it
        reply.id = call.id
        self._listener.on_reply(mesh, "keeper", seat.rank, reply)
