"""Decides what each step runs: continuous batching, chunks, prefix hits and preemption.

It plans ahead of results. Workers feed each sampled token back themselves and skip rows whose
sequence has stopped, so a step can be planned as if all the steps before it had succeeded. Only
answered steps fill the prefix cache, so neither a fault nor a rejected draft takes anything back.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import grpc

from stepring.errors import StepringError
from stepring.scheduler.cadence import Cadence
from stepring.scheduler.kv_cache_manager import KVCacheManager
from stepring.scheduler.model_change import other_weights, require_same_model
from stepring.scheduler.planned_step import PlannedStep
from stepring.scheduler.request import Output, Request, longest_sequence, make_request
from stepring.scheduler.suspects import Suspects
from stepring.scheduler.waiting import WaitingQueue
from stepring.stream_state import Message
from stepring.v1 import executor_pb2 as pb

REASONS: dict[int, Literal["stop", "length"]] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}
# A prompt that is cached costs the step one token, but all of it is hashed and sent.
ADMITTED_TOKENS = 1 << 17

Part = TypeVar("Part", pb.Logprobs, pb.PromptLogprobs)


@dataclass
class Counters:
    steps: int = 0
    prefix_hit_tokens: int = 0
    pulls: int = 0  # requests whose prompt's KV came from a prefill instance
    pull_fallbacks: int = 0  # those for which it should have, and was computed here instead
    preemptions: int = 0
    swaps: int = 0  # preemptions that kept their KV on the host
    recomputes: int = 0  # requests that lost their KV to a fault
    reclaims: int = 0  # requests that went on from their KV after one


class Planner:
    def __init__(
        self,
        info: pb.Info,
        *,
        max_step_tokens: int | None = None,
        iterations: int = 1,
        stream_interval: float = 0,
        prefix_caching: bool = True,
        speculate: bool = True,
        max_strikes: int = 4,
        ids: Iterator[int] | None = None,
    ) -> None:
        """Planners that hand requests to each other must draw from the same `ids`."""
        self.counters = Counters()
        self.info = info
        self.steps_answered = 0
        self.is_interrupted = False  # then it cannot plan, until `reclaim` or `lose_kv`
        self.waiting = WaitingQueue()
        self._wanted_tokens = max_step_tokens
        self._wanted_cadence = iterations, stream_interval
        self._prefix_caching = prefix_caching
        self._speculates = speculate
        self._suspects = Suspects(max_strikes)
        self._needs_dummy_step = False
        self._turn = 0  # the batch that was planned last
        self._ids = ids or itertools.count(1)
        self._running: dict[int, Request] = {}  # oldest first
        self._unsent: set[int] = set()  # running, and added to the workers with their next row
        self._finished_ids: list[int] = []  # not yet cleaned up
        self._in_flight: deque[PlannedStep] = deque()
        self._unanswered_drafts = 0  # the most that a row may have accepted in those steps
        self.adopt(info)

    def __len__(self) -> int:
        return len(self.waiting) + len(self._running)

    @property
    def active(self) -> int:
        """Requests that no drain holds back."""
        return len(self) - len(self.waiting.held)

    @property
    def running(self) -> Iterable[Request]:
        return self._running.values()

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def depth(self) -> int:
        return self._cadence.depth

    @property
    def busy_batches(self) -> int:
        """Steps for more would only queue up behind each other, and keep a new prompt waiting."""
        batches = self._open_batches()
        is_full = self.active >= batches or self._has_prompts()  # whose chunks may overlap
        return batches if is_full else max(1, self.active)

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects.ids)

    # Requests

    def add(
        self,
        prompt: Sequence[int],
        sampling: pb.Sampling,
        deliver: Callable[[Output | StepringError], None],
        generated: Sequence[int] = (),
        **extras: Any,
    ) -> int:
        """`extras` are fields of the Request."""
        id_ = next(self._ids)
        request = make_request(id_, prompt, generated, sampling, self.info, deliver, **extras)
        if reason := request.finish_reason:
            deliver(Output([], [], reason, request.weights_fingerprint))
        else:
            self.waiting.append(request)
        return id_

    def abort(self, request_id: int) -> bool:
        """Returns whether it had the request."""
        return self._drop(request_id)

    def fail_all(self, error: StepringError) -> None:
        for request in [*self._running.values(), *self.waiting]:
            self._fail(request, error)

    def migrate_in(self, request: Request) -> None:
        """Queues a request that has no KV, and was accepted under another Info."""
        self.waiting.append(request)
        request.block_hashes = []
        room = longest_sequence(self.info)
        if request.max_length > room:
            message = f"the daemon now has room for {room} tokens, not {request.max_length}"
            self._fail(request, StepringError(grpc.StatusCode.RESOURCE_EXHAUSTED, message))

    def migrate_out(self, struck_too: bool) -> list[Request]:
        """After a fault, gives up the requests with no strike, or with one. Never a suspect."""
        requests = (*self._running.values(), *self.waiting)
        leaving = [request for request in requests if request.strikes <= struck_too]
        self.counters.recomputes += sum(request.id in self._running for request in leaving)
        for request in leaving:
            self._drop(request.id)
        return leaving

    # Steps

    def plan(self) -> list[Message]:
        """What to send next, in order. Nothing, if only a result or a new request can help."""
        step, rows = pb.Step(), PlannedStep()
        if self._needs_dummy_step:
            # A step that succeeds tells the daemon that it is not in a crash loop.
            self._needs_dummy_step, step.dummy = False, True
            self._in_flight.append(rows)
            return [step]
        if self._suspects.ids and self._suspects.ids.isdisjoint(self._running):
            if self._in_flight:
                return []
            self._requeue(self._running.values())
        # Extra iterations would keep a prompt waiting.
        if self._cadence.iterations > 1 and not self._has_prompts():
            rows.iterations = self._cadence.iterations
        if self._drafts:
            rows.drafts = self._drafts
            rows.headroom = self._unanswered_drafts + rows.most_accepted + self._lookahead
        for _ in range(self.batches):
            self._turn = (self._turn + 1) % self.batches
            self._fill(step, rows)
            if has_work := bool(rows.ids or rows.swapped_out):
                break

        messages: list[Message] = []
        if self._finished_ids:
            messages.append(pb.Cleanup(sequence_ids=self._finished_ids))
            self._finished_ids = []
        if has_work:
            if self._unsent:
                self._add_sequences(step, rows)
            rows.write_to(step)
            messages.append(step)
            self._in_flight.append(rows)
            self._unanswered_drafts += rows.most_accepted
            self.counters.steps += 1
        return messages

    def apply(self, result: pb.StepResult) -> None:
        """Takes the result of the oldest step in flight."""
        rows = self._in_flight.popleft()
        self.steps_answered += 1
        self._unanswered_drafts -= rows.most_accepted
        self._cadence.observe(result, rows.iterations)
        for _, host_blocks in rows.swapped_in:
            self.kv_cache.host.free(host_blocks)
        for error in result.refused:
            if request := self._running.get(error.sequence_id):
                # The caller has never seen the sequence's id.
                error.message = error.message.removeprefix(f"sequence {request.id}: ")
                self._fail(request, StepringError.from_proto(error))
        for part in result.prompt_logprobs:
            request = self._running.get(part.sequence_id)
            if request and request.prompt_logprobs is not None:
                request.prompt_logprobs[part.position - 1 :] = _detached(part).entries
        reasons = {each.sequence_id: REASONS[each.reason] for each in result.stopped}
        logprobs: dict[int, list[pb.Logprobs]] = {}
        for entry in result.logprobs:
            logprobs.setdefault(entry.sequence_id, []).append(_detached(entry))

        sampled, taken, weights = result.token_ids[:], 0, self._weights
        for id_, end, count in zip(rows.ids, rows.ends, result.token_counts[:], strict=True):
            tokens = sampled[taken : taken + count]
            taken += count
            if not (request := self._running.get(id_)):
                continue
            if count:
                request.token_ids += tokens
                end = len(request.token_ids) - 1
                request.computed_tokens += count - rows.iterations  # the accepted drafts
            request.written_tokens = end
            if end // self._block_size > request.cached_blocks:
                self.kv_cache.cache_blocks(request)
            if request.strikes:
                self._suspects.note_progress(request)
            if count:
                scores = () if request.prompt_logprobs is None else self._end_prompt(request)
                if reason := reasons.get(id_):
                    self._drop(id_)
                request.deliver(Output(tokens, logprobs.get(id_, []), reason, weights, scores))

    def ask_for_the_epoch(self) -> None:
        """Any response tells it, and no sequence has the id 0."""
        self._finished_ids.append(0)

    # Faults and leases

    def interrupt(self, fault: StepringError | None = None) -> None:
        """The workers have lost their sequences, and the steps in flight have failed.

        Goes back to what the answered steps left. `fault` is given if a request may have caused it.
        """
        suspected = [each for each in self._running.values() if each.id not in self._unsent]
        while self._in_flight:
            self._undo_swaps(self._in_flight.pop())
        for request in self._running.values():
            request.computed_tokens = request.written_tokens
        for request in suspected:
            if fault and (error := self._suspects.strike(request, fault)):
                self._fail(request, error)
                self._needs_dummy_step = True
        if self._suspects.ids:
            self.counters.recomputes += len(self._running)
            self._requeue(self._running.values())
        self._unsent, self._finished_ids = set(self._running), []
        self._unanswered_drafts, self.is_interrupted = 0, True

    def reclaim(self, kept: pb.KeptKv) -> None:
        """After `interrupt`, goes on from the KV that has outlived the fault."""
        if not kept.device_tokens:
            self.lose_kv()
            return
        for request in self.kv_cache.cut_to(kept, [*self._running.values(), *self.waiting]):
            self.counters.recomputes += 1
            self.kv_cache.free_host(request)
            if request.id in self._running:
                self._requeue([request])
        self.counters.reclaims += len(self._running)
        self.is_interrupted = False

    def lose_kv(self, fault: StepringError | None = None) -> None:
        """Like `interrupt`, but trusts no block any more."""
        self.interrupt(fault)
        self.counters.recomputes += len(self._running)
        self._requeue(self._running.values())
        for request in self.waiting:
            request.host_blocks = []
        self._finished_ids, self.is_interrupted = [], False
        self.kv_cache = KVCacheManager(self.info, self._prefix_caching)

    def adopt(self, info: pb.Info) -> None:
        """Starts on a new lease, perhaps after an update or a restart with other settings."""
        require_same_model(self.info.model, info.model)
        self.info, limits = info, info.limits
        self._weights = info.model.weights_fingerprint
        self._block_size = info.kv.block_size
        self._max_tokens = min(
            self._wanted_tokens or limits.max_step_tokens, limits.max_step_tokens
        )
        self.batches = limits.overlapping_steps or 1
        self._max_rows = min(limits.max_step_sequences, self._max_tokens)
        self._max_running = self.batches * self._max_rows
        self._max_running = min(self._max_running, info.kv.states or self._max_running)
        self._drafts = info.speculation.draft_tokens if self._speculates else 0
        self._lookahead = info.speculation.lookahead_tokens
        self._cadence = Cadence(info, *self._wanted_cadence)
        self.lose_kv()
        self.waiting.release()
        for request in self.waiting:
            self.migrate_in(request)

    def _undo_swaps(self, failed: PlannedStep) -> None:
        for request, host_blocks in failed.swapped_in:
            if request.id in self._running:
                self._requeue([request])
                request.host_blocks, request.computed_tokens = host_blocks, request.written_tokens
            else:
                self.kv_cache.host.free(host_blocks)
        for request in failed.swapped_out:
            self.kv_cache.free_host(request)

    # Filling a step

    def _has_prompts(self) -> bool:
        return self.active > len(self._running) or any(
            each.computed_tokens < len(each.token_ids) - 1 for each in self._running.values()
        )

    def _open_batches(self) -> int:
        """Each costs a reading of the weights, so one more than the stages pays only when full."""
        stages = self.info.parallel.pp
        fills_all = min(self.active, self._max_running) >= self.batches * self._max_rows
        return self.batches if fills_all or stages < 2 else min(stages, self.batches)

    def _fill(self, step: pb.Step, rows: PlannedStep) -> None:
        """With the requests of the batch whose turn it is, and its share of those that wait."""
        batch = [each for each in self._running.values() if each.batch == self._turn]
        budget, crowded, sent_tokens, resumes = self._max_tokens, False, 0, bool(self._unsent)
        for request in batch:
            if resumes and request.id in self._unsent:
                if sent_tokens >= ADMITTED_TOKENS:
                    continue
                sent_tokens += request.size
            if (
                budget
                and request.id in self._running
                and request.computed_tokens < request.max_length - 1
            ):
                running = len(self._running)
                count = self._add_row(step, rows, request, budget)
                budget -= count
                crowded |= not count or len(self._running) < running
        batches = self._open_batches()
        share = min(math.ceil(min(self.active, self._max_running) / batches), self._max_rows)
        for _ in range(len(batch), share if self._turn < batches else 0):
            if not budget or crowded or sent_tokens >= ADMITTED_TOKENS:
                break
            if not (admitted := self._admit(step, rows)):
                break
            budget -= self._add_row(step, rows, admitted, budget)
            sent_tokens += admitted.size

    def _add_row(self, step: pb.Step, rows: PlannedStep, request: Request, budget: int) -> int:
        """Returns how many tokens the row computes; 0 if there were no blocks for it."""
        pending = len(request.token_ids) - request.computed_tokens
        count = min(pending, budget) if pending > 1 else 1
        if (end := request.computed_tokens + count + rows.iterations - 1) >= request.max_length:
            end = request.max_length - 1
        appended = 0
        if end + rows.headroom > len(request.blocks) * self._block_size:
            if (new_blocks := self._extend_table(step, rows, request, end)) is None:
                return 0
            if request.id not in self._unsent:
                rows.new_block_ids += new_blocks
                appended = len(new_blocks)
        request.computed_tokens = end
        rows.ids.append(request.id)
        rows.ends.append(end)
        rows.token_counts.append(count)
        rows.new_block_counts.append(appended)
        return count

    def _extend_table(
        self, step: pb.Step, rows: PlannedStep, request: Request, end: int
    ) -> list[int] | None:
        """To wherever the row may end, or else None. Drafts get only blocks that are to spare."""
        cache, held, last = self.kv_cache, len(request.blocks), request.max_length - 1
        wanted = cache.blocks_for(min(end + rows.headroom, last)) - held
        if request.computed_tokens >= len(request.token_ids):
            # Its rows in flight may accept drafts, as far as its table goes.
            end += min(self._unanswered_drafts, held * self._block_size - request.computed_tokens)
        needed = max(0, cache.blocks_for(min(end, last)) - held)
        while needed > cache.device.num_free:
            # A victim's tokens must all be known before it can be added again.
            if self._in_flight or self._preempt_youngest(step, rows) is request:
                return None
        spare = cache.device.num_free - len(self._running)
        return cache.append_blocks(request, max(needed, min(wanted, spare)))

    def _admit(self, step: pb.Step, rows: PlannedStep) -> Request | None:
        if len(self._running) >= self._max_running or (self._suspects.ids and self._running):
            return None
        if not (request := self._next_waiting()) or request.handover or not self._reserve(request):
            return None
        self.waiting.pop(request.id)
        if request.host_blocks:
            rows.swapped_in.append((request, self.kv_cache.swap_in(request, step)))
        return self._start(request)

    def _next_waiting(self) -> Request | None:
        """Nothing that it has is from other weights than this lease's."""
        while request := self.waiting.first:
            if (began_on := request.weights_fingerprint) and began_on != self._weights:
                if request.has_output or request.is_pinned:
                    self._fail(request, other_weights(began_on, self._weights))
                    continue
                if request.prompt_logprobs:
                    request.prompt_logprobs = []
            request.weights_fingerprint = self._weights
            break
        return request

    def _reserve(self, request: Request, spare: int = 0) -> bool:
        # A spare block for each running request keeps this one from being preempted at once.
        if not self.kv_cache.allocate(request, watermark=len(self._running) + spare):
            return False
        self.counters.prefix_hit_tokens += (hits := request.cached_blocks * self._block_size)
        if request.usage and not request.was_admitted:
            request.usage.prefix_queries += len(request.token_ids)
            request.usage.prefix_hits += hits
        request.was_admitted = True
        return True

    def _start(self, request: Request) -> Request:
        request.batch = self._turn
        self._running[request.id] = request
        self._unsent.add(request.id)
        return request

    def _add_sequences(self, step: pb.Step, rows: PlannedStep) -> None:
        for id_ in filter(self._unsent.__contains__, rows.ids):
            self._running[id_].add_to(step)
        self._unsent.difference_update(rows.ids)

    def _preempt_youngest(self, step: pb.Step, rows: PlannedStep) -> Request:
        victim = next(reversed(self._running.values()))
        self.counters.preemptions += 1
        if victim.usage:
            victim.usage.preemptions += 1
        if self.kv_cache.swap_out(victim, step):
            self.counters.swaps += 1
            rows.swapped_out.append(victim)
        self._retire(victim)
        self.waiting.prepend(victim)
        return victim

    # Ending a request, or its run

    def _end_prompt(self, request: Request) -> Sequence[pb.Logprobs]:
        self.kv_cache.prompt_logprobs.store(request, request.prompt_logprobs or [])
        return request.take_prompt_logprobs()

    def _requeue(self, running: Iterable[Request]) -> None:
        for request in list(running):
            self._retire(request)
            self.waiting.prepend(request)
        self.waiting.sort(ahead=self._suspects.ids)

    def _fail(self, request: Request, error: StepringError) -> None:
        self.abort(request.id)
        request.deliver(error)

    def _drop(self, request_id: int) -> bool:
        self._suspects.ids.discard(request_id)
        if request := self.waiting.pop(request_id):
            self.kv_cache.free_host(request)
        elif request := self._running.get(request_id):
            self._retire(request)
        return request is not None

    def _retire(self, request: Request) -> None:
        # Its blocks are free at once: steps run in order, so its queued rows come before any reuse.
        del self._running[request.id]
        self._unsent.discard(request.id)
        self._finished_ids.append(request.id)
        self.kv_cache.free(request)


def _detached(part: Part) -> Part:
    """A copy, or a slow reader would keep every whole response alive."""
    (copy := type(part)()).CopyFrom(part)
    return copy
