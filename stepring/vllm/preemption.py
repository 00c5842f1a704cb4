"""Keeps blocks that were never computed out of vLLM's prefix cache.

vLLM caches a request's blocks as it schedules them. Under its priority policy it may then preempt
that request within the same step, and a later hit would read whatever the blocks held before.
"""

import functools

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from stepring.vllm.frontend import uses_stepring


def guard_preemption() -> None:
    preempt = Scheduler._preempt_request

    @functools.wraps(preempt)
    def evict_and_preempt(self: Scheduler, request: Request, timestamp: float) -> None:
        if uses_stepring(self.vllm_config):
            # The count does not yet include the step that is being scheduled.
            computed_blocks = request.num_computed_tokens // self.block_size
            (table,) = self.kv_cache_manager.get_block_ids(request.request_id)
            self.kv_cache_manager.evict_blocks(set(table[computed_blocks:]))
        preempt(self, request, timestamp)

    Scheduler._preempt_request = evict_and_preempt
