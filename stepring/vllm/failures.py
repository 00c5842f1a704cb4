"""Fails a request whose numbers are not finite, and lets vLLM serve on.

vLLM caches blocks as soon as it has scheduled them, so other requests may share those that the
failed one was to fill. The daemon refuses these too, and they are computed again.
"""

import time
from typing import Any

from vllm.config import SchedulerConfig
from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from stepring.errors import StepringError
from stepring.v1 import executor_pb2 as pb
from stepring.vllm.steps import Refusal, StepOutput, Translator

logger = init_logger("vllm.stepring")


def extend_scheduler(config: SchedulerConfig, translator: Translator) -> None:
    """An executor has no way of its own to end a request, so the scheduler gets a subclass."""
    handler = _RefusalHandler(translator)

    class StepringScheduler(config.get_scheduler_cls()):  # type: ignore[misc]
        def update_from_output(self, scheduled: SchedulerOutput, output: StepOutput) -> Any:
            failed = [each for refusal in output.refusals for each in handler.take(self, refusal)]
            outputs = super().update_from_output(scheduled, output)
            for client, each in failed:
                outputs.setdefault(client, EngineCoreOutputs()).outputs.append(each)
            return outputs

    config.scheduler_cls = StepringScheduler


class _RefusalHandler:
    def __init__(self, translator: Translator) -> None:
        self._translator = translator
        # For each block that was evicted, the last sequence that can have hit it before that.
        self._evicted: dict[int, int] = {}

    def take(self, scheduler: Any, refusal: Refusal) -> list[tuple[int, EngineCoreOutput]]:
        """Gives the request's client and its last output, if it ends."""
        error = refusal.error
        is_victim = any(self._evicted.get(block, 0) >= error.sequence_id for block in refusal.hits)
        if not (is_victim or error.code == pb.CODE_DATA_LOSS):
            raise StepringError.from_proto(error)
        self._evicted.update(dict.fromkeys(refusal.unwritten, self._translator.last_id))
        scheduler.kv_cache_manager.evict_blocks(set(refusal.unwritten))

        request = scheduler.requests.get(refusal.row.request_id)
        if request is None or request.is_finished():
            return []
        is_running = request.status == RequestStatus.RUNNING
        if is_victim and is_running and self._translator.is_current(refusal):
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic())
            self._translator.preempted.append(request.request_id)
        if is_victim and request.status == RequestStatus.PREEMPTED:
            # Its rows that are still in flight give no token.
            request.num_output_placeholders = request.async_tokens_to_discard = 0
            scheduler.prev_step_scheduled_req_ids.discard(request.request_id)
            return []

        logger.error("Request %s failed: %s", request.request_id, error.message)
        scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        output = EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=FinishReason.ERROR,
            stop_reason=error.message,
            events=request.take_events(),
            trace_headers=request.trace_headers,
        )
        return [(request.client_index, output)]
