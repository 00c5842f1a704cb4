"""The planner's part of prefill/decode: blocks that are out on lease, and blocks that a pull fills.

Blocks of both kinds belong to no running sequence, and are free again only when the daemon says so.
"""

import logging
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import grpc

from stepring.errors import StepringError
from stepring.scheduler.planned_step import PlannedStep
from stepring.scheduler.planner import Planner
from stepring.scheduler.request import Handover, Output, Request
from stepring.stream_state import Message
from stepring.v1 import executor_pb2 as pb
from stepring.v1.transfer_pb2 import PullItem

MAX_PULLS = 64

log = logging.getLogger("stepring")


@dataclass(eq=False)
class Lease:
    request: Request
    blocks: list[int]
    handle: str = ""
    unwanted: bool = False


@dataclass(eq=False)
class Pull:
    request: Request
    item: PullItem
    after: int  # steps that must have been answered, as they may name its blocks
    started: bool = False
    unwanted: bool = False


class HandoverPlanner(Planner):
    def __init__(self, info: pb.Info, **options: Any) -> None:
        self.leases: dict[int, Lease] = {}  # by request id, as are the next two
        self.pulls: dict[int, Pull] = {}
        self._arrived: OrderedDict[int, Request] = OrderedDict()
        self._to_release: list[str] = []
        self._last_cleanup = 0
        super().__init__(info, **options)

    def __len__(self) -> int:
        return super().__len__() + len(self.pulls) + len(self._arrived)

    def plan(self) -> list[Message]:
        messages = self._plan_and_export()
        if first := self.waiting.first:
            self._reserve_pulls()
            if not messages and self.waiting.first is not first:
                return self._plan_and_export()  # for those that waited behind them
        return messages

    def abort(self, request_id: int) -> bool:
        if (lease := self.leases.get(request_id)) and not lease.unwanted:
            lease.unwanted = True
            self._to_release += filter(None, [lease.handle])
        if pull := self.pulls.get(request_id):
            pull.unwanted = True
            if not pull.started:
                self.on_pulled(pull, None)
        if request := self._arrived.pop(request_id, None):
            self.kv_cache.free(request)
        return super().abort(request_id) or bool(lease or pull or request)

    def interrupt(self, fault: StepringError | None = None) -> None:
        """Leases and pulls end with their epoch. What was pulled stays in the prefix cache."""
        leases, self.leases, self._to_release = self.leases, {}, []
        for lease in leases.values():
            self.kv_cache.device.free(lease.blocks)
            if not (lease.handle or lease.unwanted):
                self._fail(lease.request, _unavailable(f"its KV was lost: {fault or 'a fault'}"))
        unwanted = {id_ for id_, pull in self.pulls.items() if pull.unwanted}
        for request in (*(pull.request for pull in self.pulls.values()), *self._arrived.values()):
            self.kv_cache.free(request)
            if request.id not in unwanted:
                self.waiting.prepend(request)
        self.waiting.sort(ahead=self._suspects.ids)
        self.pulls, self._arrived, self._last_cleanup = {}, OrderedDict(), 0
        super().interrupt(fault)

    def fail_all(self, error: StepringError) -> None:
        waiting = [each.request for each in self.leases.values() if not each.handle]
        pulling = [each.request for each in self.pulls.values() if not each.unwanted]
        for request in (*waiting, *pulling, *self._arrived.values()):
            self._fail(request, error)
        super().fail_all(error)

    # The prefill side

    def reject_prefills(self, why: str) -> None:
        """The decode side can compute them sooner than this one will be back."""
        for request in [each for each in self.waiting if each.on_export]:
            self._fail(request, _unavailable(why))

    def on_exported(self, request_id: int, response: pb.RunResponse) -> None:
        if not (lease := self.leases.get(request_id)):
            return
        lease.handle = response.handle
        if not response.handle:
            if not lease.unwanted:  # as when its step was refused, and so wrote nothing to export
                lease.request.deliver(StepringError.from_proto(response.error))
            lease.unwanted = True
            self.on_lease_end(request_id)
        elif lease.unwanted:
            self._to_release.append(lease.handle)
        elif lease.request.on_export:
            lease.request.on_export(lease.handle)

    def on_lease_end(self, request_id: int) -> None:
        if lease := self.leases.pop(request_id, None):
            self.kv_cache.device.free(lease.blocks)
            if not (lease.handle or lease.unwanted):
                lease.request.deliver(_unavailable("the daemon did not keep its lease"))

    def take_releases(self) -> list[str]:
        handles, self._to_release = self._to_release, []
        return handles

    def _plan_and_export(self) -> list[Message]:
        messages = super().plan()
        if messages and isinstance(messages[0], pb.Cleanup):
            self._last_cleanup = self.steps_answered + self.steps_in_flight
        if messages and isinstance(messages[-1], pb.Step):
            for request in map(self._running.__getitem__, self._in_flight[-1].ids):
                if request.on_export and request.computed_tokens == request.prompt_length:
                    messages.append(self._export(request))
        return messages

    def _export(self, request: Request) -> pb.Export:
        self.kv_cache.device.share(request.blocks)
        self.leases[request.id] = Lease(request, list(request.blocks))
        return pb.Export(
            id=request.id,
            tokens=request.prompt_length,
            block_ids=request.blocks,
            adapter_digest=request.adapter_digest,
        )

    # The decode side

    def take_due_pulls(self) -> list[Pull]:
        due = [p for p in self.pulls.values() if not p.started and p.after <= self.steps_answered]
        for pull in due:
            pull.started = True
        return due

    def on_pulled(self, pull: Pull, failure: str | None) -> None:
        """No rank writes to its blocks any more."""
        request, handover = pull.request, pull.request.handover
        if self.pulls.get(request.id) is not pull or not handover:
            return  # its epoch is over
        del self.pulls[request.id]
        request.handover = None
        if pull.unwanted:
            self.kv_cache.free(request)
        elif failure:
            self.kv_cache.free(request)
            self.fall_back(failure)
            self.waiting.prepend(request)
        else:
            # Only now, since the pull has also shown that the peer runs the same model.
            self._take_first_token(request, handover)

    def fall_back(self, why: str) -> None:
        self.counters.pull_fallbacks += 1
        log.warning("recomputing a prompt on the decode side: %s", why)

    def _take_first_token(self, request: Request, handover: Handover) -> None:
        self.counters.pulls += 1
        request.token_ids += handover.token_ids
        request.computed_tokens = request.written_tokens = request.prompt_length
        self.kv_cache.cache_blocks(request)
        request.take_prompt_logprobs()
        if reason := request.finish_reason:
            self.kv_cache.free(request)
        else:
            self._arrived[request.id] = request
        first = list(handover.token_ids), list(handover.logprobs)
        request.deliver(Output(*first, reason, self._weights, handover.prompt_logprobs))

    def _next_waiting(self) -> Request | None:
        request = super()._next_waiting()
        if request and request.handover and request.handover.weights_fingerprint != self._weights:
            request.handover = None
            self.fall_back("prefill computed it with other weights")
        return request

    def _reserve_pulls(self) -> None:
        while len(self.pulls) + len(self._arrived) < MAX_PULLS and not self.has_suspects:
            if not (request := self._next_waiting()) or not request.handover:
                break
            if not self._reserve(request, spare=len(self.pulls) + len(self._arrived)):
                break
            end = self.kv_cache.blocks_for(request.prompt_length)
            item = PullItem(
                peer=request.handover.peer,
                handle=request.handover.handle,
                start_token=request.computed_tokens,
                end_token=request.prompt_length,
                block_ids=request.blocks[request.cached_blocks : end],
                adapter_digest=request.adapter_digest,
            )
            self.pulls[request.id] = Pull(request, item, self._last_cleanup)
            self.waiting.pop(request.id)

    def _admit(self, step: pb.Step, rows: PlannedStep) -> Request | None:
        if self._arrived and len(self._running) < self._max_running:
            return self._start(self._arrived.popitem(last=False)[1])
        return super()._admit(step, rows)


def _unavailable(why: str) -> StepringError:
    return StepringError(grpc.StatusCode.UNAVAILABLE, why)
