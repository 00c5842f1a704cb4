"""Turns vLLM's scheduler outputs into the daemon's requests."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput

from stepring.v1 import executor_pb2 as pb
from stepring.vllm.request_state import BlockTable, RequestState, Row


class Batch(NamedTuple):
    """One scheduler output: a Cleanup and Steps to send in order, and the rows of them all."""

    messages: list[pb.Step | pb.Cleanup]
    rows: list[Row]


class Translator:
    def __init__(self, req_states: Mapping[str, RequestState], info: pb.Info) -> None:
        self._req_states = req_states
        self._gone: list[int] = []
        self.last_id = 0  # of a sequence; they only rise
        self.follow(info)

    def follow(self, info: pb.Info) -> None:
        self._block_size = info.kv.block_size
        self._drafts = info.speculation.draft_tokens
        self._max_rows = info.limits.max_step_sequences
        self._turns = info.limits.overlapping_steps or 1
        # Each step reads all weights, so the one beyond a pipeline's stages is the last resort.
        self._first_turns = info.parallel.pp if info.parallel.pp > 1 else self._turns
        # The other half is ample for the rows.
        self._max_new_bytes = info.limits.max_message_bytes // 2

    def release(self, req_state: RequestState) -> None:
        """vLLM has taken its blocks back. The next batch drops its sequence."""
        if req_state.table and req_state.table.sequence_id:
            self._gone.append(req_state.table.sequence_id)
        req_state.table = None

    def translate(self, scheduled: SchedulerOutput) -> Batch:
        appended: dict[str, list[int]] = {}
        # For its second model runner, vLLM lists resumed requests here too.
        for new in scheduled.scheduled_new_reqs:
            self._begin_table(new.req_id, new.block_ids, new.num_computed_tokens)
        cached = scheduled.scheduled_cached_reqs
        for request_id, blocks, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            if request_id in cached.resumed_req_ids:
                self._begin_table(request_id, blocks, computed)
            elif blocks:
                (appended[request_id],) = blocks

        steps, rows = self._make_steps(scheduled.num_scheduled_tokens, appended)
        gone, self._gone = self._gone, []
        cleanup = [pb.Cleanup(sequence_ids=gone)] if gone else []
        return Batch([*cleanup, *steps], list(itertools.chain.from_iterable(rows)))

    def _begin_table(self, request_id: str, blocks: tuple[list[int]], computed: int) -> None:
        req_state, (block_ids,) = self._req_states[request_id], blocks
        self.release(req_state)
        req_state.table = BlockTable(list(block_ids), computed, computed, computed)

    def _add(self, req_state: RequestState, table: BlockTable) -> pb.NewSequence:
        table.sequence_id = self.last_id = self.last_id + 1
        if req_state.has_begun:
            req_state.sampling.ClearField("prompt_logprobs")
        return pb.NewSequence(
            id=table.sequence_id,
            token_ids=req_state.request.all_token_ids.copy(),
            prompt_length=req_state.request.num_prompt_tokens,
            computed_tokens=table.scheduled,
            block_ids=_daemon_blocks(table.block_ids),
            sampling=req_state.sampling,
            adapter=req_state.adapter,
            images=req_state.images,
        )

    def _make_steps(
        self, token_counts: dict[str, int], appended: dict[str, list[int]]
    ) -> tuple[list[pb.Step], list[list[Row]]]:
        """Mostly as many as the daemon overlaps. But vLLM lets a request hit blocks that an earlier
        row of the same batch fills, as with n > 1, and the daemon shares only computed blocks.
        """
        if self._turns > 1:
            self._deal(token_counts)
        steps: list[pb.Step] = []
        rows: list[list[Row]] = []
        new_bytes: dict[int, int] = {}
        filled_by: dict[int, int] = {}  # block id to step index
        for request_id, count in token_counts.items():
            req_state, blocks = self._req_states[request_id], appended.get(request_id, ())
            table = req_state.table
            assert table is not None
            first = table.scheduled // self._block_size
            index = (table.turn or 0) % self._turns
            size = 0
            if new := None if table.sequence_id else self._add(req_state, table):
                hits = table.block_ids[:first]
                index = max([index, *(filled_by.get(block, -1) + 1 for block in hits)])
                size = new.ByteSize()
            while (index < len(rows) and len(rows[index]) >= self._max_rows) or (
                new and index in new_bytes and new_bytes[index] + size > self._max_new_bytes
            ):
                index += 1
            while index >= len(steps):
                steps.append(pb.Step())
                rows.append([])

            step = steps[index]
            if new:
                new_bytes[index] = new_bytes.get(index, 0) + size
                step.new_sequences.append(new)
            step.sequence_ids.append(table.sequence_id)
            step.token_counts.append(count)
            step.new_block_counts.append(len(blocks))
            if blocks:
                step.new_block_ids.extend(_daemon_blocks(blocks))
                table.block_ids += blocks
            rows[index].append(Row(req_state, table, table.sequence_id, count))
            table.scheduled += count
            for block in table.block_ids[first : table.scheduled // self._block_size]:
                filled_by[block] = index
        if self._drafts:
            for step in steps:
                step.draft_counts.extend([self._drafts] * len(step.sequence_ids))
        return [step for step in steps if step.sequence_ids], rows

    def _deal(self, request_ids: Iterable[str]) -> None:
        """A request keeps its turn, since an earlier one would come before its token is there."""
        tables = [table for each in request_ids if (table := self._req_states[each].table)]
        rows = Counter(table.turn for table in tables)
        for table in tables:
            if table.turn is None:
                turn = min(range(self._first_turns), key=rows.__getitem__)
                table.turn = turn if rows[turn] < self._max_rows else self._turns - 1
                rows[table.turn] += 1


def _daemon_blocks(block_ids: Iterable[int]) -> list[int]:
    """vLLM's block 0 is a placeholder that full attention never uses, so its ids start at 1."""
    return [block_id - 1 for block_id in block_ids]
