"""Decides what becomes of a request that the daemon has refused, or that was running at a fault.

vLLM caches blocks as soon as it has scheduled them, so other requests may share those that a
refused one was to fill. The daemon refuses these too, and they are computed again.
"""

from vllm.logger import init_logger
from vllm.v1.request import RequestStatus

from stepring.scheduler.suspects import SUSPECT_STRIKES, TOKENS_TO_CLEAR
from stepring.v1 import executor_pb2 as pb
from stepring.vllm.adapters import Adapters
from stepring.vllm.request_state import RequestState, Row
from stepring.vllm.scheduler_state import SchedulerState
from stepring.vllm.steps import Translator

logger = init_logger("vllm.stepring")

MAX_STRIKES = 4
_OWN_FAULT = (pb.CODE_INVALID_ARGUMENT, pb.CODE_RESOURCE_EXHAUSTED)


class Failures:
    def __init__(
        self, sched_state: SchedulerState, translator: Translator, adapters: Adapters
    ) -> None:
        self._sched_state, self._translator, self._adapters = sched_state, translator, adapters
        # For each block that was evicted, the last sequence that can have hit it before that.
        self._evicted: dict[int, int] = {}
        self._suspects: list[RequestState] = []

    def refused(self, row: Row, error: pb.Error) -> None:
        sched_state, req_state = self._sched_state, row.req_state
        request, table = req_state.request, row.table
        hits = table.block_ids[: table.hit_tokens // sched_state.block_size]
        is_victim = any(self._evicted.get(block, 0) >= row.sequence_id for block in hits)
        lacks_kv = error.code == pb.CODE_FAILED_PRECONDITION and error.field in (
            "computed_tokens",
            "block_ids",
        )
        void = table.block_ids[table.answered // sched_state.block_size :]
        if lacks_kv and not is_victim:
            logger.warning("vLLM counted on KV that the daemon does not have: %s", error.message)
            void = table.block_ids
        self._evicted.update(dict.fromkeys(void, self._translator.last_id))
        sched_state.evict(void)
        if request.is_finished():
            return

        if lacks_adapter := error.field == "adapter":
            self._adapters.forget(req_state)
        if not (is_victim or lacks_kv or lacks_adapter):
            cause = error.message.removeprefix(f"sequence {row.sequence_id}: ")
            sched_state.fail(request, cause, is_invalid=error.code in _OWN_FAULT)
        elif not is_victim and self._count_strike(req_state) >= MAX_STRIKES:
            sched_state.fail(request, error.message)
        elif request.status == RequestStatus.RUNNING and req_state.table is not table:
            # A reset of the prefix cache has started it anew.
            sched_state.discard_no_tokens(request)
        else:
            if request.status == RequestStatus.RUNNING:
                sched_state.preempt(request)
            sched_state.expect_no_tokens(request)

    def strike(self, req_state: RequestState) -> None:
        """Or one request that kills its worker would keep the daemon recovering for good."""
        if (strikes := self._count_strike(req_state)) >= MAX_STRIKES:
            cause = f"it was running at {strikes} faults of the daemon in a row, and may cause them"
            self._sched_state.fail(req_state.request, cause)
        elif strikes >= SUSPECT_STRIKES and req_state not in self._suspects:
            self._suspects.append(req_state)

    def suspects(self) -> list[RequestState]:
        """Each runs by itself until it is cleared, which tells a culprit from its neighbours."""
        if self._suspects:
            self._suspects = [each for each in self._suspects if not _is_cleared(each)]
        return self._suspects

    def _count_strike(self, req_state: RequestState) -> int:
        req_state.strikes = 1 if _is_cleared(req_state) else req_state.strikes + 1
        req_state.struck_at = req_state.request.num_output_tokens
        return req_state.strikes


def _is_cleared(req_state: RequestState) -> bool:
    tokens = req_state.request.num_output_tokens - req_state.struck_at
    return bool(tokens >= TOKENS_TO_CLEAR or req_state.request.is_finished())
