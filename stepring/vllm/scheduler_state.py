"""Corrects what vLLM's scheduler has recorded. All that reaches into its private state is here."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from vllm.logger import init_logger
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import Request, RequestStatus

from stepring.v1 import executor_pb2 as pb

logger = init_logger("vllm.stepring")

INVALID = "invalid request: "  # begins the stop_reason of a request that was itself at fault


class SchedulerState:
    """Block ids are vLLM's."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._cache = scheduler.kv_cache_manager
        self._pool = self._cache.block_pool
        self._failed: list[tuple[int, EngineCoreOutput]] = []
        self.block_size: int = scheduler.block_size
        # The daemon compiles and enforces grammars, so vLLM need not wait for each token's mask.
        scheduler.structured_output_manager.grammar_init = lambda request: None

    @property
    def running(self) -> list[Request]:
        return list(self._scheduler.running)

    @property
    def waiting(self) -> list[Request]:
        return [*self._scheduler.skipped_waiting, *self._scheduler.waiting]

    def take_over_grammar(self, request: Request) -> bool:
        """Says whether vLLM would apply it from the first token, and not after the thinking."""
        at_once = self._scheduler.structured_output_manager.should_fill_bitmask(request)
        request.structured_output_request, request.status = None, RequestStatus.WAITING
        return bool(at_once)

    def fail(self, request: Request, cause: str, is_invalid: bool = False) -> None:
        """An executor has no way of its own to end a request."""
        log = logger.info if is_invalid else logger.error
        log("Request %s failed: %r", request.request_id, cause)
        self._scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ERROR)
        output = EngineCoreOutput(
            request_id=request.request_id,
            new_token_ids=[],
            finish_reason=FinishReason.ERROR,
            stop_reason=INVALID + cause if is_invalid else cause,
            events=request.take_events(),
            trace_headers=request.trace_headers,
        )
        self._failed.append((request.client_index, output))

    def report_failures(self, outputs: dict[int, EngineCoreOutputs]) -> None:
        failed, self._failed = self._failed, []
        for client, output in failed:
            outputs.setdefault(client, EngineCoreOutputs()).outputs.append(output)

    def nothing_scheduled(self) -> SchedulerOutput:
        output = SchedulerOutput.make_empty()
        output.finished_req_ids = self._scheduler.finished_req_ids
        self._scheduler.finished_req_ids = set()
        return output

    @contextmanager
    def hidden(self, requests: Collection[Request]) -> Iterator[None]:
        """Keeps these waiting requests from being scheduled. They stay in line."""
        waiting = self._scheduler.waiting
        waiting.remove_requests(requests)
        self._scheduler.skipped_waiting.remove_requests(requests)
        yield
        line = [*waiting, *requests]
        waiting.remove_requests(line)
        line.sort(key=lambda each: (each.status != RequestStatus.PREEMPTED, each.arrival_time))
        for request in line:
            waiting.add_request(request)

    def preempt(self, request: Request) -> None:
        self._scheduler.running.remove(request)
        self._scheduler._preempt_request(request, time.monotonic())

    def expect_no_tokens(self, request: Request) -> None:
        """Its rows in flight give none."""
        request.num_output_placeholders = request.async_tokens_to_discard = 0
        self._scheduler.prev_step_scheduled_req_ids.discard(request.request_id)

    def discards_tokens(self, request: Request) -> bool:
        """Those of a row that was in flight when the prefix cache was reset."""
        return bool(request.async_tokens_to_discard)

    def discard_no_tokens(self, request: Request) -> None:
        request.async_tokens_to_discard = 0

    def accept_drafts(self, request: Request, count: int) -> None:
        """As if vLLM had scheduled exactly these. So it never caches a rejected draft's block."""
        if self.discards_tokens(request):
            return
        if request.status == RequestStatus.RUNNING:
            request.num_computed_tokens += count
        if request.num_output_placeholders:
            request.num_output_placeholders += count

    def make_room_for_drafts(self, speculation: pb.Speculation) -> None:
        """Each step in flight may leave a sequence ahead of vLLM's count by all of its drafts."""
        steps = self._scheduler.vllm_config.max_concurrent_batches
        ahead = steps * speculation.draft_tokens + speculation.lookahead_tokens
        self._scheduler.num_lookahead_tokens = ahead

    def rewind(self, request: Request, computed: int) -> None:
        """It keeps its blocks, and computes all from here on again."""
        request.num_computed_tokens = computed
        self.evict_uncomputed(request)
        (manager,) = self._cache.coordinator.single_type_managers
        if cached := manager.num_cached_block.get(request.request_id):
            manager.num_cached_block[request.request_id] = min(cached, computed // self.block_size)

    def evict_uncomputed(self, request: Request) -> None:
        """vLLM caches blocks as soon as it has scheduled them."""
        (table,) = self._cache.get_block_ids(request.request_id)
        self.evict(table[request.num_computed_tokens // self.block_size :])

    def evict(self, block_ids: Iterable[int]) -> None:
        self._cache.evict_blocks(set(block_ids))

    def evict_short(self, written: Sequence[int]) -> None:
        """Takes the written tokens of each block."""
        blocks = range(1, self._pool.num_gpu_blocks)
        self.evict(block for block in blocks if written[block] < self.block_size)

    def empty_cache(self, daemon_blocks: int) -> None:
        """With no request running. From now on vLLM uses only the blocks that the daemon has."""
        pool = self._pool
        if not self._cache.reset_prefix_cache():
            raise RuntimeError("vLLM's prefix cache could not be emptied")
        count = min(daemon_blocks + 1, len(pool.blocks))
        for block in pool.blocks[count : pool.num_gpu_blocks]:
            pool.free_block_queue.remove(block)
        pool.free_block_queue.append_n(pool.blocks[pool.num_gpu_blocks : count])
        pool.num_gpu_blocks = count


def salt_prefix(request: Request, salt: str) -> None:
    """For a request that has no blocks. It shares a prefix only with those of the same salt."""
    request.cache_salt = f"{salt}:{request.cache_salt or ''}"
    request.block_hashes.clear()
    request.update_block_hashes()
