"""Puts a subclass on whichever scheduler vLLM was to use, and runs it against the daemon.

An executor alone can neither end a request, nor hold one back, nor take back a step.
"""

import random
import time
from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from stepring.errors import StepringError
from stepring.v1 import executor_pb2 as pb
from stepring.vllm.adapters import Adapters
from stepring.vllm.admission import Admission
from stepring.vllm.failures import Failures
from stepring.vllm.grammars import Grammars
from stepring.vllm.image_inputs import images_of
from stepring.vllm.images import Images
from stepring.vllm.lease import Lease
from stepring.vllm.outputs import StepOutput, keep_prompt_logprobs
from stepring.vllm.recovery import Recovery
from stepring.vllm.request_state import RequestState
from stepring.vllm.requests import to_grammar, to_sampling
from stepring.vllm.scheduler_state import SchedulerState
from stepring.vllm.steps import Batch, Translator

# vLLM's loop takes new requests, aborts and signals only between steps, so no step may wait long.
OUTAGE_SECONDS = 0.05
HELD_SECONDS = 0.002
_STATUS_OF = {
    pb.FINISH_REASON_STOP: RequestStatus.FINISHED_STOPPED,
    pb.FINISH_REASON_LENGTH: RequestStatus.FINISHED_LENGTH_CAPPED,
}


class Driver:
    """Everything here runs on the thread of vLLM's engine."""

    def __init__(
        self,
        config: VllmConfig,
        sched_state: SchedulerState,
        lease: Lease,
        grammars: Grammars,
        adapters: Adapters,
        images: Images,
    ) -> None:
        self._config, self._sched_state, self._lease = config, sched_state, lease
        self._grammars, self._adapters, self._images = grammars, adapters, images
        self._info = lease.info
        self._seeds = random.Random(config.model_config.seed)
        self._req_states: dict[str, RequestState] = {}
        self._translator = Translator(self._req_states, lease.info)
        self._failures = Failures(sched_state, self._translator, adapters)
        self._recovery = Recovery(sched_state, self._req_states, self._failures, lease.info)
        self._admission = Admission(
            sched_state, self._req_states, lease, grammars, adapters, images, self._failures
        )
        self._batches = 0  # in flight, with rows
        self.stopped: dict[str, RequestStatus] = {}  # by the daemon, in the latest output
        sched_state.make_room_for_drafts(lease.info.speculation)

    def enter(self, request: Request, add: Callable[[Request], None]) -> None:
        params, model = request.sampling_params, self._config.model_config
        room = model.max_model_len - request.num_prompt_tokens
        sampling = to_sampling(params, self._seeds.getrandbits(64), model.get_vocab_size(), room)
        req_state = self._req_states[request.request_id] = RequestState(request, sampling)
        is_constrained = request.use_structured_output
        at_once = is_constrained and self._sched_state.take_over_grammar(request)
        add(request)
        if request.mm_features:
            req_state.images = images_of(request.mm_features)
            self._images.add(req_state)
        if request.lora_request:
            try:
                self._adapters.enter(req_state)
            except StepringError as error:
                self._sched_state.fail(request, str(error), is_invalid=True)
                return
        if is_constrained:
            self._constrain(req_state, at_once)

    def leave(self, request: Request) -> None:
        req_state = self._req_states.pop(request.request_id)
        self._translator.release(req_state)
        self._grammars.drop(req_state)
        self._images.drop(req_state)
        self._adapters.drop(req_state)

    def preempting(self, request: Request) -> None:
        # Under its priority policy, vLLM may take back a chunk within the step that cached it.
        self._sched_state.evict_uncomputed(request)
        self._translator.release(self._req_states[request.request_id])

    def schedule(self, schedule: Callable[[], SchedulerOutput]) -> SchedulerOutput:
        sched_state, lease = self._sched_state, self._lease
        if lease.is_usable and lease.is_draining and self._is_drained():
            lease.let_go()
        if not (lease.is_usable or self._resume()):
            return sched_state.nothing_scheduled()
        if not (held := self._admission.held()):
            return schedule()
        with sched_state.hidden(held):
            scheduled = schedule()
        if not (scheduled.num_scheduled_tokens or self._batches):
            time.sleep(HELD_SECONDS)
        return scheduled

    def translate(self, scheduled: SchedulerOutput) -> Batch:
        batch = self._translator.translate(scheduled)
        self._batches += bool(batch.rows)
        return batch

    def take(self, output: StepOutput) -> None:
        """Before vLLM does."""
        self._batches -= bool(output.rows)
        self._recovery.lost += output.rows[output.answered :]
        news, self.stopped = output.news, {}
        if news.refused or news.stopped or news.prompt_logprobs:
            rows = {row.sequence_id: row for row in output.rows}
            for error in news.refused:
                self._failures.refused(rows[error.sequence_id], error)
            for each in news.stopped:
                request_id = rows[each.sequence_id].req_state.request.request_id
                self.stopped[request_id] = _STATUS_OF[each.reason]
            for chunk in news.prompt_logprobs:
                keep_prompt_logprobs(rows[chunk.sequence_id].req_state, chunk)

        not_run = {*news.skipped_ids, *(error.sequence_id for error in news.refused)}
        for index, row in enumerate(output.rows[: output.answered]):
            req_state, table, sequence_id, count = row
            if sequence_id in not_run:
                continue
            tokens, request = output.sampled_token_ids[index], req_state.request
            table.is_confirmed = True
            table.answered += count
            if (drafts := len(tokens) - 1) > 0:
                table.answered += drafts
                table.scheduled += drafts
                self._sched_state.accept_drafts(request, drafts)
            if (
                tokens
                and req_state.prompt_logprobs
                and not self._sched_state.discards_tokens(request)
            ):
                output.prompt_logprobs_dict[request.request_id] = req_state.prompt_logprobs
                req_state.prompt_logprobs = None

    def _constrain(self, req_state: RequestState, at_once: bool) -> None:
        options = self._config.structured_outputs_config
        if not (at_once or self._info.model.HasField("thinking")):
            cause = (
                "structured output cannot wait for the end of the reasoning, as the daemon knows "
                "no thinking tokens of this model; name them with its --thinking-start and "
                "--thinking-stop"
            )
            self._sched_state.fail(req_state.request, cause, is_invalid=True)
            return
        if at_once and not options.enable_in_reasoning:  # so there is no thinking to cut short
            req_state.sampling.ClearField("thinking_budget")
        grammar = to_grammar(req_state.request.sampling_params.structured_outputs, options)
        grammar.includes_thinking = at_once
        self._grammars.add(req_state, grammar)

    def _is_drained(self) -> bool:
        return not (
            self._sched_state.running or any(each.has_begun for each in self._req_states.values())
        )

    def _resume(self) -> bool:
        if self._batches or not (comeback := self._lease.take_comeback(OUTAGE_SECONDS)):
            return False
        self._info = comeback.info
        self._recovery.resume(comeback)
        self._translator.follow(comeback.info)
        self._sched_state.make_room_for_drafts(comeback.info.speculation)
        self._adapters.forget()
        if comeback.is_new_stream:
            self._grammars.compile_again()
        return True


def extend_scheduler(config: VllmConfig, attach: Callable[[SchedulerState], Driver]) -> None:
    """`attach` is called once vLLM has made its scheduler."""

    class StepringScheduler(config.scheduler_config.get_scheduler_cls()):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._sched_state = SchedulerState(self)
            self._driver = attach(self._sched_state)

        def add_request(self, request: Request) -> None:
            self._driver.enter(request, super().add_request)

        def schedule(self) -> SchedulerOutput:
            return self._driver.schedule(super().schedule)

        def update_from_output(self, scheduled: SchedulerOutput, output: StepOutput) -> Any:
            self._driver.take(output)
            outputs = super().update_from_output(scheduled, output)
            self._sched_state.report_failures(outputs)
            return outputs

        def _update_request_with_output(
            self, request: Request, token_ids: list[int]
        ) -> tuple[list[int], bool]:
            token_ids, is_stopped = super()._update_request_with_output(request, token_ids)
            # A grammar ends also where vLLM would go on, as under ignore_eos.
            status = self._driver.stopped.get(request.request_id)
            if status and token_ids and not is_stopped:
                request.status, is_stopped = status, True
            return token_ids, is_stopped

        def _preempt_request(self, request: Request, timestamp: float) -> None:
            self._driver.preempting(request)
            super()._preempt_request(request, timestamp)

        def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
            self._driver.leave(request)
            return super()._free_request(request, *args, **kwargs)

    config.scheduler_config.scheduler_cls = StepringScheduler
