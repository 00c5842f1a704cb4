"""Answers the process lane: the calls about a worker that the worker cannot answer itself."""

import asyncio
import signal
from collections import defaultdict

from executor.config.topology import RankInfo
from executor.errors import Fault
from executor.logs import log
from executor.model.files import ModelChanged
from executor.pool.pool import Pool
from executor.pool.weights import NodeWeights
from executor.pool.worker import Worker
from executor.tasks import Spawn
from executor.transport.outlets import PROCESS_LANE
from stepring.v1.worker_pb2 import Call, Failure, Reply


class ProcessControl:
    """One handler for each of the lane's fields in `Call.body`, under that field's name."""

    def __init__(self, pool: Pool, weights: NodeWeights, is_slave: bool, spawn: Spawn) -> None:
        self._pool = pool
        self._weights = weights
        self._is_slave = is_slave
        self._unverified: dict[int, str] = {}  # the files' stamp when each such rank started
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

    async def discard(self, call: Call, rank_info: RankInfo) -> Reply:
        if rank_info.rank in call.discard.ranks:
            async with self._starting[rank_info.rank]:
                if not self._living(rank_info):
                    self._pool.kept[rank_info.rank].discard(weights=call.discard.weights)
        return Reply()

    async def start(self, call: Call, rank_info: RankInfo) -> Reply:
        rank = rank_info.rank
        async with self._starting[rank]:
            if not self._living(rank_info):
                if self._unverified.pop(rank, None):  # what it left may be another model's
                    self._pool.kept[rank].discard(weights=True)
                try:
                    if not self._pool.has_weights(rank):
                        self._unverified[rank] = await self._weights.files.before_load()
                except Fault as fault:
                    return self._refusal(fault)
                await self._pool.start(rank_info)
        return Reply()

    async def verify_model(self, call: Call, rank_info: RankInfo) -> Reply:
        async with self._starting[rank_info.rank]:
            stamp, worker = self._unverified.get(rank_info.rank), self._living(rank_info)
            if not (stamp and worker):
                return Reply()
            try:
                if await self._weights.files.verify() == stamp:
                    del self._unverified[rank_info.rank]
                    return Reply()
                # They are the model's now, but need not have been all the while.
                message = "the model's files were touched while it loaded them"
                reply = Reply(failure=Failure(kind=Failure.KIND_MODEL_TOUCHED, message=message))
            except Fault as fault:
                reply = self._refusal(fault)
            worker.process.signal(signal.SIGKILL)
            await worker.gone.wait()
            return reply

    async def stage_weights(self, call: Call, rank_info: RankInfo) -> Reply:
        try:
            return Reply(staged_weights=await self._weights.stage(call.stage_weights))
        except Fault as fault:
            return _unfit(fault)

    async def commit_weights(self, call: Call, rank_info: RankInfo) -> Reply:
        try:
            await self._weights.follow(call.commit_weights, rank_info.rank)
        except Fault as fault:
            return _unfit(fault)
        return Reply()

    async def follow_weights(self, call: Call, rank_info: RankInfo) -> Reply:
        async with self._starting[rank_info.rank]:
            try:
                had_others = await self._weights.follow(call.follow_weights, rank_info.rank)
            except Fault as fault:
                return _unfit(fault)
            if had_others and (worker := self._living(rank_info)):
                log.warning(
                    "replacing a worker", rank=rank_info.rank, reason="it has other weights"
                )
                worker.process.signal(signal.SIGKILL)
                await worker.gone.wait()
        return Reply()

    async def diagnose(self, call: Call, rank_info: RankInfo) -> Reply:
        if worker := self._living(rank_info):
            return Reply(report=await worker.report())
        return Reply(failure=Failure(message="it is dead"))

    def _refusal(self, fault: Fault) -> Reply:
        if not isinstance(fault, ModelChanged):
            return Reply(failure=Failure(message=str(fault)))
        if self._is_slave:
            raise fault  # it exits, and the master waits for a node that has the model
        return Reply(failure=Failure(kind=Failure.KIND_MODEL_CHANGED, message=str(fault)))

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


def _unfit(fault: Fault) -> Reply:
    # A file's name that is not UTF-8 leaves surrogates in the text, which protobuf refuses.
    message = str(fault).encode(errors="replace").decode()
    return Reply(failure=Failure(kind=Failure.KIND_CONFIG, message=message))
