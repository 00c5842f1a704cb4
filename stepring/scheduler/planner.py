"""Decides what each step runs: continuous batching, chunks, prefix hits and preemption.

It plans ahead of results. Workers feed each sampled token back themselves and skip rows whose
sequence has stopped, so a step can be planned as if all the steps before it had succeeded.

A request may be what kills the workers. So each fault is a strike against all that were running,
and a request with two strikes is a suspect: it runs alone until it gets further, or strikes out.
"""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import grpc

from stepring.errors import StepringError
from stepring.identity.parts import differences, in_order
from stepring.scheduler.kv_cache_manager import KVCacheManager
from stepring.scheduler.request import Output, Request, length_limit, longest_sequence
from stepring.stream_state import Message
from stepring.v1 import executor_pb2 as pb

REASONS: dict[int, Literal["stop", "length"]] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}
SUSPECT_STRIKES = 2
# Two, since a recompute gives one token without a decode step.
TOKENS_TO_CLEAR = 2
# A longer step leaves time to plan, send and launch the next. A third would only delay prompts.
SHORT_STEP_NS = 20_000_000
# A prompt that is cached costs the step one token, but all of it is hashed and sent.
ADMITTED_TOKENS = 1 << 17


@dataclass
class Counters:
    steps: int = 0
    prefix_hit_tokens: int = 0
    pulls: int = 0  # requests whose prompt's KV came from a prefill instance
    pull_fallbacks: int = 0  # those for which it should have, and was computed here instead
    preemptions: int = 0
    swaps: int = 0  # preemptions that kept their KV on the host
    recomputes: int = 0  # requests that lost their KV to a fault


@dataclass(slots=True)
class _Rows:
    """A step's rows while it is planned, since a list takes an entry far sooner than a message."""

    iterations: int = 1
    ids: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # how far each will be computed
    token_counts: list[int] = field(default_factory=list)
    new_block_counts: list[int] = field(default_factory=list)
    new_block_ids: list[int] = field(default_factory=list)

    def write_to(self, step: pb.Step) -> None:
        step.iterations = self.iterations
        step.sequence_ids.extend(self.ids)
        if sum(self.token_counts) > len(self.ids):
            step.token_counts.extend(self.token_counts)
        if self.new_block_ids:
            step.new_block_counts.extend(self.new_block_counts)
            step.new_block_ids.extend(self.new_block_ids)


class Planner:
    def __init__(
        self,
        info: pb.Info,
        *,
        max_step_tokens: int | None = None,
        iterations: int = 1,
        stream_interval: float = 0,
        prefix_caching: bool = True,
        max_strikes: int = 4,
        ids: Iterator[int] | None = None,
    ) -> None:
        """Planners that hand requests to each other must draw from the same `ids`."""
        self.counters = Counters()
        self.info = info
        self.steps_answered = 0
        self.depth = 2  # the steps in flight that keep the device busy
        self._wanted_tokens = max_step_tokens
        self._wanted_iterations = iterations
        self._stream_interval = stream_interval
        self._prefix_caching = prefix_caching
        self._max_strikes = max_strikes
        self._suspects: set[int] = set()
        self._needs_dummy_step = False
        self._turn = 0  # the batch that was planned last
        self._ids = ids or itertools.count(1)
        self._waiting: OrderedDict[int, Request] = OrderedDict()
        self._running: dict[int, Request] = {}  # oldest first
        self._finished_ids: list[int] = []  # not yet cleaned up
        self._in_flight: deque[_Rows] = deque()
        self.adopt(info)

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def adopt(self, info: pb.Info) -> None:
        """Starts on a new lease, perhaps of a daemon that was restarted with other settings."""
        _require_same_model(self.info.model, info.model)
        limits = info.limits
        self.info = info
        self._block_size = info.kv.block_size
        self._max_tokens = min(
            self._wanted_tokens or limits.max_step_tokens, limits.max_step_tokens
        )
        self.batches = limits.overlapping_steps or 1
        self._max_running = self.batches * min(limits.max_step_sequences, self._max_tokens)
        self._choose_iterations()
        self._admit_below = math.inf
        self.lose_kv()
        for request in list(self._waiting.values()):
            self.migrate_in(request)

    def migrate_in(self, request: Request) -> None:
        """Queues a request that has no KV, and was accepted under another Info."""
        self._waiting[request.id] = request
        request.block_hashes = []
        room = longest_sequence(self.info)
        if request.max_length > room:
            message = f"the daemon now has room for {room} tokens, not {request.max_length}"
            self._fail(request, StepringError(grpc.StatusCode.RESOURCE_EXHAUSTED, message))

    def migrate_out(self, struck_too: bool) -> list[Request]:
        """After `lose_kv`, gives up the requests with no strike, or with one. Never a suspect."""
        leaving = [id_ for id_, request in self._waiting.items() if request.strikes <= struck_too]
        return [self._waiting.pop(id_) for id_ in leaving]

    def admit_no_newer(self) -> None:
        """Requests that come from now on wait for the next lease."""
        self._admit_below = min(self._admit_below, next(self._ids))

    def add(
        self,
        prompt: Sequence[int],
        sampling: pb.Sampling,
        deliver: Callable[[Output | StepringError], None],
        generated: Sequence[int] = (),
        **extras: Any,
    ) -> int:
        """`extras` are fields of the Request."""
        max_length = length_limit(prompt, sampling, self.info)
        bounded = pb.Sampling()
        bounded.CopyFrom(sampling)
        bounded.max_tokens = max_length - len(prompt)
        request = Request(
            next(self._ids),
            [*prompt, *generated],
            len(prompt),
            max_length,
            bounded,
            deliver,
            **extras,
        )
        if reason := request.finish_reason:
            deliver(Output([], [], reason))
        else:
            self._waiting[request.id] = request
        return request.id

    def abort(self, request_id: int) -> bool:
        """Returns whether it had the request."""
        return self._drop(request_id)

    def ask_for_the_epoch(self) -> None:
        """Any response tells it, and no sequence has the id 0."""
        self._finished_ids.append(0)

    def _drop(self, request_id: int) -> bool:
        self._suspects.discard(request_id)
        if request := self._waiting.pop(request_id, None):
            self.kv_cache.host.free(request.host_blocks)
        elif request := self._running.get(request_id):
            self._retire(request)
        return request is not None

    def plan(self) -> list[Message]:
        """What to send next, in order. Nothing, if only a result or a new request can help."""
        step, rows = pb.Step(), _Rows()
        if self._needs_dummy_step:
            # A step that succeeds tells the daemon that it is not in a crash loop.
            self._needs_dummy_step, step.dummy = False, True
            self._in_flight.append(rows)
            return [step]
        if self._suspects and self._suspects.isdisjoint(self._running):
            if self._in_flight:
                return []
            self._requeue_running()
        # Extra iterations would keep a prompt waiting.
        if self._iterations > 1 and not self._has_prompts():
            rows.iterations = self._iterations
        for _ in range(self.batches):
            self._turn = (self._turn + 1) % self.batches
            self._fill(step, rows)
            if has_work := bool(rows.ids or step.swap_out.sources):
                break

        messages: list[Message] = []
        if self._finished_ids:
            messages.append(pb.Cleanup(sequence_ids=self._finished_ids))
            self._finished_ids = []
        if has_work:
            rows.write_to(step)
            messages.append(step)
            self._in_flight.append(rows)
            self.counters.steps += 1
        return messages

    def apply(self, result: pb.StepResult) -> None:
        """Takes the result of the oldest step in flight."""
        self.steps_answered += 1
        self.depth = 3 if self.info.overlap and result.run_ns < SHORT_STEP_NS else 2
        if self._stream_interval:
            self._choose_iterations(result)
        for error in result.refused:
            if request := self._running.get(error.sequence_id):
                self._fail(request, StepringError.from_proto(error))
        reasons = {each.sequence_id: REASONS[each.reason] for each in result.stopped}
        logprobs: dict[int, list[pb.Logprobs]] = {}
        for entry in result.logprobs:
            # A copy, or a slow reader would keep every whole response alive.
            logprobs.setdefault(entry.sequence_id, []).append(copy := pb.Logprobs())
            copy.CopyFrom(entry)

        rows, sampled, taken = self._in_flight.popleft(), result.token_ids[:], 0
        for id_, end, count in zip(rows.ids, rows.ends, result.token_counts[:], strict=True):
            tokens = sampled[taken : taken + count]
            taken += count
            if request := self._running.get(id_):
                request.token_ids += tokens
                if end // self._block_size > request.cached_blocks:
                    self.kv_cache.cache_blocks(request, min(end, len(request.token_ids) - 1))
                if request.strikes and (
                    len(request.token_ids) >= request.length_at_strike + TOKENS_TO_CLEAR
                ):
                    request.strikes = 0
                    self._suspects.discard(id_)
                if id_ in reasons:
                    self._drop(id_)
                if tokens:
                    request.deliver(Output(tokens, logprobs.get(id_, []), reasons.get(id_)))

    def lose_kv(self, fault: StepringError | None = None) -> None:
        """Trusts no block any more. `fault` is given if the running requests may have caused it."""
        self.counters.recomputes += len(self._running)
        if fault:
            for request in list(self._running.values()):
                self._strike(request, fault)
        self._requeue_running()
        for request in self._waiting.values():
            request.computed_tokens, request.host_blocks = 0, []
        self._in_flight.clear()
        self._finished_ids.clear()
        self.kv_cache = KVCacheManager(self.info, self._prefix_caching)

    def fail_all(self, error: StepringError) -> None:
        for request in [*self._running.values(), *self._waiting.values()]:
            self._fail(request, error)

    def _fail(self, request: Request, error: StepringError) -> None:
        self.abort(request.id)
        request.deliver(error)

    def _strike(self, request: Request, fault: StepringError) -> None:
        request.strikes += 1
        request.length_at_strike = len(request.token_ids)
        if request.strikes >= self._max_strikes:
            message = f"the request was running at {request.strikes} faults in a row; the last: "
            self._fail(request, StepringError(grpc.StatusCode.ABORTED, f"{message}{fault}"))
            self._needs_dummy_step = True
        elif request.strikes >= SUSPECT_STRIKES:
            self._suspects.add(request.id)

    def _requeue_running(self) -> None:
        requests = [*self._running.values(), *self._waiting.values()]
        for request in list(self._running.values()):
            self._retire(request)
        requests.sort(key=lambda request: (request.id not in self._suspects, request.id))
        self._waiting = OrderedDict((request.id, request) for request in requests)

    def _choose_iterations(self, last: pb.StepResult | None = None) -> None:
        """As many as fit in the stream interval, if they are as quick as the last step's."""
        wanted: float = self._wanted_iterations
        if last and last.run_ns and (passes := max(last.token_counts, default=0)):
            wanted = max(wanted, self._stream_interval * passes / (last.run_ns / 1e9))
        self._iterations = int(min(wanted, self.info.limits.max_iterations))

    def _has_prompts(self) -> bool:
        return len(self) > len(self._running) or any(
            each.computed_tokens < len(each.token_ids) - 1 for each in self._running.values()
        )

    def _fill(self, step: pb.Step, rows: _Rows) -> None:
        """With the requests of the batch whose turn it is, and its share of those that wait."""
        batch = [each for each in self._running.values() if each.batch == self._turn]
        budget, crowded = self._max_tokens, False
        for request in batch:
            if (
                budget
                and request.id in self._running
                and request.computed_tokens < request.max_length - 1
            ):
                running = len(self._running)
                count = self._add_row(step, rows, request, budget)
                budget -= count
                crowded |= not count or len(self._running) < running
        admitted_tokens = 0
        for _ in range(len(batch), math.ceil(min(len(self), self._max_running) / self.batches)):
            if not budget or crowded or not (admitted := self._admit(step)):
                break
            budget -= self._add_row(step, rows, admitted, budget)
            admitted_tokens += len(admitted.token_ids)
            crowded = admitted_tokens >= ADMITTED_TOKENS

    def _add_row(self, step: pb.Step, rows: _Rows, request: Request, budget: int) -> int:
        """Returns how many tokens the row computes; 0 if there were no blocks for it."""
        pending = len(request.token_ids) - request.computed_tokens
        count = min(pending, budget) if pending > 1 else 1
        end = min(request.computed_tokens + count + rows.iterations - 1, request.max_length - 1)
        needed = 0
        if end > len(request.blocks) * self._block_size:
            needed = self.kv_cache.blocks_for(end) - len(request.blocks)
            while needed > self.kv_cache.device.num_free:
                # A victim's tokens must all be known before it can be added again.
                if self._in_flight or self._preempt_youngest(step) is request:
                    return 0
            rows.new_block_ids += self.kv_cache.append_blocks(request, needed)
        request.computed_tokens = end
        rows.ids.append(request.id)
        rows.ends.append(end)
        rows.token_counts.append(count)
        rows.new_block_counts.append(needed)
        return count

    def _admit(self, step: pb.Step) -> Request | None:
        if not self._waiting or len(self._running) >= self._max_running:
            return None
        request = next(iter(self._waiting.values()))
        if request.id >= self._admit_below or (self._suspects and self._running):
            return None
        if not self._reserve(request):
            return None
        if request.host_blocks:
            self.kv_cache.swap_in(request, step)
        return self._start(step, self._waiting.pop(request.id))

    def _reserve(self, request: Request, spare: int = 0) -> bool:
        # A spare block for each running request keeps this one from being preempted at once.
        if not self.kv_cache.allocate(request, watermark=len(self._running) + spare):
            return False
        self.counters.prefix_hit_tokens += request.cached_blocks * self._block_size
        return True

    def _start(self, step: pb.Step, request: Request) -> Request:
        request.batch = self._turn
        step.new_sequences.add(
            id=request.id,
            token_ids=request.token_ids,
            prompt_length=request.prompt_length,
            computed_tokens=request.computed_tokens,
            block_ids=request.blocks,
            sampling=request.sampling,
            adapter=request.adapter,
        )
        self._running[request.id] = request
        return request

    def _preempt_youngest(self, step: pb.Step) -> Request:
        victim = next(reversed(self._running.values()))
        self.counters.preemptions += 1
        self.counters.swaps += self.kv_cache.swap_out(victim, step)
        self._retire(victim)
        self._waiting[victim.id] = victim
        self._waiting.move_to_end(victim.id, last=False)
        return victim

    def _retire(self, request: Request) -> None:
        # Its blocks are free at once: steps run in order, so its queued rows come before any reuse.
        del self._running[request.id]
        self._finished_ids.append(request.id)
        self.kv_cache.free(request)


def _require_same_model(old: pb.ModelInfo, new: pb.ModelInfo) -> None:
    if _identity(old) != _identity(new):
        message = f"the daemon now serves {new.name} in {new.dtype}, which is another model"
        before = in_order(old.identity_parts)
        if found := differences(before, "the one before", new.identity_parts, "this start"):
            message += f": {found}"
        raise StepringError(grpc.StatusCode.FAILED_PRECONDITION, message)


def _identity(model: pb.ModelInfo) -> tuple[str, ...]:
    """A daemon that gives no parts has fingerprinted only its weights."""
    return model.weights_fingerprint, *(() if model.identity_parts else (model.name, model.dtype))
