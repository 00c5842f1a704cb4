"""Takes vLLM's scheduler back to what the daemon still has after an interruption."""

from collections.abc import Mapping, Sequence

from stepring.v1 import executor_pb2 as pb
from stepring.vllm.failures import Failures
from stepring.vllm.lease import Comeback
from stepring.vllm.request_state import BlockTable, RequestState, Row
from stepring.vllm.scheduler_state import SchedulerState


class Recovery:
    def __init__(
        self,
        sched_state: SchedulerState,
        req_states: Mapping[str, RequestState],
        failures: Failures,
        info: pb.Info,
    ) -> None:
        self._sched_state, self._req_states, self._failures = sched_state, req_states, failures
        self._fingerprint = info.model.weights_fingerprint
        self.lost: list[Row] = []  # unanswered; nothing is scheduled behind them

    def resume(self, comeback: Comeback) -> None:
        """With no batch in flight."""
        sched_state, lost, self.lost = self._sched_state, self.lost, []
        for req_state in dict.fromkeys(row.req_state for row in lost):
            if not req_state.request.is_finished():
                self._failures.strike(req_state)
        self._change_weights(comeback.info.model.weights_fingerprint)

        written = [0, *comeback.kept]  # by vLLM's ids
        keeps_running = comeback.kept and not self._failures.suspects()
        for req_state in self._req_states.values():
            sched_state.expect_no_tokens(req_state.request)
            if req_state.table:
                req_state.table.sequence_id = 0
        # Backwards, as each goes to the front of the queue.
        for request in reversed(sched_state.running):
            table = self._req_states[request.request_id].table
            if keeps_running and table and self._is_whole(table, written):
                table.scheduled, table.hit_tokens = table.answered, 0
                sched_state.rewind(request, table.answered)
            else:
                sched_state.preempt(request)

        if comeback.kept:
            # Where a lost row never began, its blocks still count what they held before.
            for row in lost:
                sched_state.evict(
                    row.table.block_ids[row.table.answered // sched_state.block_size :]
                )
            sched_state.evict_short(written)
        else:
            sched_state.empty_cache(comeback.info.kv.device_blocks)

    def _change_weights(self, fingerprint: str) -> None:
        if fingerprint != self._fingerprint:
            self._fingerprint = fingerprint
            for req_state in [each for each in self._req_states.values() if each.has_begun]:
                cause = "the daemon came back with other weights than those that it began on"
                self._sched_state.fail(req_state.request, cause)

    def _is_whole(self, table: BlockTable, written: Sequence[int]) -> bool:
        size = self._sched_state.block_size
        return table.is_confirmed and all(
            written[block] >= min(size, table.answered - index * size)
            for index, block in enumerate(table.block_ids)
        )
