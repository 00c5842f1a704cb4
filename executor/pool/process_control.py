"""Answers the process lane: the calls about a worker that the worker cannot answer itself."""

import asyncio
import signal
from collections import defaultdict

from executor.config.topology import RankInfo
from executor.logs import log
from executor.pool.pool import Pool
from executor.pool.worker import Worker
from executor.tasks import Spawn
from executor.transport.outlets import PROCESS_LANE
from stepring.v1.worker_pb2 import Call, Failure, Reply


class ProcessControl:
    """One handler for each of the lane's fields in `Call.body`, under that field's name."""

    def __init__(self, pool: Pool, spawn: Spawn) -> None:
        self._pool = pool
        self._spawn = spawn
        self._starting: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    def serve(self) -> None:
        for mesh in self._pool.rank_infos:
            self._spawn(self._take_calls(mesh))

    async def kill(self, call: Call, rank_info: RankInfo) -> Reply:
        if rank_info.rank in call.kill.ranks:
            async with self._starting[rank_info.rank]:
                if worker := self._living(rank_info):
                    worker.process.signal(signal.SIGKILL)
                    await worker.gone.wait()
        return Reply()

    async def kill_frozen(self, call: Call, rank_info: RankInfo) -> Reply:
        if (worker := self._living(rank_info)) and worker.is_stopped:
            log.warning("replacing a worker", rank=rank_info.rank, reason="a signal has stopped it")
            worker.process.signal(signal.SIGKILL)
        return Reply()

    async def start(self, call: Call, rank_info: RankInfo) -> Reply:
        async with self._starting[rank_info.rank]:
            if not self._living(rank_info):
                await self._pool.start(rank_info)
        return Reply()

    async def diagnose(self, call: Call, rank_info: RankInfo) -> Reply:
        if worker := self._living(rank_info):
            return Reply(report=await worker.report())
        return Reply(failure=Failure(message="it is dead"))

    def _living(self, rank_info: RankInfo) -> Worker | None:
        worker = self._pool.workers.get(rank_info.rank)
        return worker if worker and not worker.gone.is_set() else None

    async def _take_calls(self, mesh: int) -> None:
        while True:
            call = Call.FromString(await self._pool.outlets[mesh].process_calls.get())
            for rank_info in self._pool.rank_infos[mesh]:
                self._spawn(self._answer(mesh, rank_info, call))

    async def _answer(self, mesh: int, rank_info: RankInfo, call: Call) -> None:
        try:
            async with asyncio.timeout(call.timeout):
                reply: Reply = await getattr(self, call.WhichOneof("body") or "")(call, rank_info)
        except TimeoutError:
            return  # the master's own clock reports it
        reply.id = call.id
        self._pool.destination.lane(mesh, PROCESS_LANE).deliver(rank_info.rank, reply)
