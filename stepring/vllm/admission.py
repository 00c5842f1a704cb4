"""Says which of vLLM's waiting requests may not be scheduled yet."""

from collections.abc import Mapping

import grpc
from vllm.v1.request import Request

from stepring.errors import StepringError
from stepring.vllm.adapters import Adapters
from stepring.vllm.failures import Failures
from stepring.vllm.grammars import Grammars
from stepring.vllm.images import Images
from stepring.vllm.lease import Lease
from stepring.vllm.request_state import RequestState
from stepring.vllm.scheduler_state import SchedulerState

_OWN_FAULT = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)


class Admission:
    def __init__(
        self,
        sched_state: SchedulerState,
        req_states: Mapping[str, RequestState],
        lease: Lease,
        grammars: Grammars,
        adapters: Adapters,
        images: Images,
        failures: Failures,
    ) -> None:
        self._sched_state, self._req_states, self._lease = sched_state, req_states, lease
        self._grammars, self._adapters, self._failures = grammars, adapters, failures
        self._images = images

    def held(self) -> list[Request]:
        """Also fails those whose grammar, images or adapter are refused."""
        for req_state, error in self._grammars.collect():
            self._fail(req_state, error)
        for req_state, error in self._images.advance(self._lease.info.limits):
            self._fail(req_state, error)
        unprepared = self._images.unprepared
        compiling, suspects = self._grammars.compiling, self._failures.suspects()
        is_draining = self._lease.is_draining
        if not (compiling or unprepared or suspects or is_draining or self._adapters.is_used):
            return []

        waiting = [self._req_states[request.request_id] for request in self._sched_state.waiting]
        held = {each for each in waiting if each in compiling or each in unprepared}
        if is_draining:
            held.update(each for each in waiting if not each.has_begun)
        if suspects:
            # Never a second one while one is running.
            running = self._sched_state.running
            alone = next((each for each in suspects if each.request in running), None)
            alone = alone or next((each for each in suspects if each not in held), None)
            held.update(each for each in waiting if alone and each is not alone)
        held.update(self._without_adapter([each for each in waiting if each not in held]))
        return [each.request for each in waiting if each in held]

    def _without_adapter(self, waiting: list[RequestState]) -> list[RequestState]:
        """The first that gets no slot holds up all behind it that need one, or it might starve."""
        line = [each for each in waiting if each.request.lora_request]
        running = (self._req_states[request.request_id] for request in self._sched_state.running)
        needed = {each.adapter.name for each in running if each.adapter} if line else set()
        for index, req_state in enumerate(line):
            try:
                if not self._adapters.bind(req_state, needed):
                    return line[index:]
            except StepringError as error:
                if error.code == grpc.StatusCode.UNAVAILABLE:
                    self._lease.poke()  # its deadline then bounds the wait
                    return line[index:]
                self._fail(req_state, error)
            if req_state.adapter:
                needed.add(req_state.adapter.name)
        return []

    def _fail(self, req_state: RequestState, error: StepringError) -> None:
        self._sched_state.fail(req_state.request, str(error), is_invalid=error.code in _OWN_FAULT)
