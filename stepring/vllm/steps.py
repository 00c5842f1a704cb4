"""Turns vLLM's scheduler outputs into the daemon's requests, and its results into vLLM's."""

import itertools
import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

from stepring.v1 import executor_pb2 as pb
from stepring.vllm.requests import to_sampling


@dataclass(slots=True)
class _Request:
    prompt_length: int
    sampling: pb.Sampling  # with the seed, which must outlast a preemption
    sequence_id: int = 0  # 0 while the daemon has no sequence for it


@dataclass(slots=True)
class _Table:
    block_ids: list[int]
    computed: int
    hits: int  # leading blocks that came from the prefix cache


class _Row(NamedTuple):
    request_id: str
    table: _Table
    first_block: int  # the first in the table that it writes


class Refusal(NamedTuple):
    """Its block ids are vLLM's."""

    error: pb.Error
    row: _Row

    @property
    def hits(self) -> list[int]:
        return _vllm_blocks(self.row.table.block_ids[: self.row.table.hits])

    @property
    def unwritten(self) -> list[int]:
        """What this row and those scheduled behind it were to fill."""
        return _vllm_blocks(self.row.table.block_ids[self.row.first_block :])


@dataclass
class StepOutput(ModelRunnerOutput):  # type: ignore[misc]
    refusals: list[Refusal] = field(default_factory=list)


@dataclass
class Batch:
    """One scheduler output: a Cleanup and Steps to send in order, and each Step's rows."""

    messages: list[pb.Step | pb.Cleanup]
    rows: list[list[_Row]]

    def output(self, results: list[pb.StepResult]) -> StepOutput:
        """Takes one result for each message."""
        rows = list(itertools.chain.from_iterable(self.rows))
        request_ids, refusals = [row.request_id for row in rows], []
        sampled: list[list[int]] = []
        logprobs: dict[int, pb.Logprobs] = {}
        for message, result in zip(self.messages, results, strict=True):
            if isinstance(message, pb.Step):
                tokens = iter(result.token_ids)
                entries = {entry.sequence_id: entry for entry in result.logprobs}
                errors = {error.sequence_id: error for error in result.refused}
                for sequence_id, count in zip(
                    message.sequence_ids, result.token_counts, strict=True
                ):
                    if sequence_id in entries:
                        logprobs[len(sampled)] = entries[sequence_id]
                    if sequence_id in errors:
                        refusals.append(Refusal(errors[sequence_id], rows[len(sampled)]))
                    sampled.append([next(tokens)] if count else [])
        return StepOutput(
            refusals=refusals,
            req_ids=request_ids,
            req_id_to_index={id_: index for index, id_ in enumerate(request_ids)},
            sampled_token_ids=sampled,
            logprobs=_logprob_table(logprobs, sampled) if logprobs else None,
        )


class Translator:
    def __init__(self, info: pb.Info, seed: int) -> None:
        self._block_size = info.kv.block_size
        # The other half is ample for the rows.
        self._max_new_bytes = info.limits.max_message_bytes // 2
        self._seeds = random.Random(seed)
        self.last_id = 0  # of a sequence; they only rise
        self._requests: dict[str, _Request] = {}
        self._tables: dict[int, _Table] = {}  # by sequence id
        self.preempted: list[str] = []  # by failures.py, of which vLLM's next output says nothing

    def translate(self, scheduled: SchedulerOutput) -> Batch:
        cached = scheduled.scheduled_cached_reqs
        # Resetting the prefix cache preempts requests without listing them as preempted.
        gone = self._release(
            itertools.chain(
                scheduled.finished_req_ids,
                scheduled.preempted_req_ids or (),
                self.preempted,
                cached.resumed_req_ids,
                (new.req_id for new in scheduled.scheduled_new_reqs),
            )
        )
        self.preempted = []
        for request_id in scheduled.finished_req_ids:
            self._requests.pop(request_id, None)

        added: dict[str, pb.NewSequence] = {}
        appended: dict[str, list[int]] = {}
        for new in scheduled.scheduled_new_reqs:
            # For its second model runner, vLLM lists resumed requests here too.
            if new.req_id not in self._requests:
                sampling = to_sampling(new.sampling_params, self._seeds.getrandbits(64))
                self._requests[new.req_id] = _Request(len(new.prompt_token_ids), sampling)
            tokens = new.prefill_token_ids or new.prompt_token_ids
            added[new.req_id] = self._add(
                new.req_id, tokens, new.num_computed_tokens, new.block_ids
            )
        for request_id, blocks, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            if request_id in cached.resumed_req_ids:
                tokens = cached.all_token_ids[request_id]
                added[request_id] = self._add(request_id, tokens, computed, blocks)
            elif blocks:
                appended[request_id] = _daemon_blocks(blocks)

        steps, rows = self._make_steps(scheduled.num_scheduled_tokens, added, appended)
        return Batch([pb.Cleanup(sequence_ids=gone), *steps] if gone else [*steps], rows)

    def is_current(self, refusal: Refusal) -> bool:
        """Whether the request has not been added again since."""
        return self._requests[refusal.row.request_id].sequence_id == refusal.error.sequence_id

    def _release(self, request_ids: Iterable[str]) -> list[int]:
        gone = []
        for request_id in request_ids:
            if (request := self._requests.get(request_id)) and request.sequence_id:
                gone.append(request.sequence_id)
                del self._tables[request.sequence_id]
                request.sequence_id = 0
        return gone

    def _add(
        self, request_id: str, token_ids: list[int], computed: int, blocks: tuple[list[int]]
    ) -> pb.NewSequence:
        request = self._requests[request_id]
        request.sequence_id = self.last_id = self.last_id + 1
        table = _Table(_daemon_blocks(blocks), computed, computed // self._block_size)
        self._tables[request.sequence_id] = table
        return pb.NewSequence(
            id=request.sequence_id,
            token_ids=token_ids,
            prompt_length=request.prompt_length,
            computed_tokens=computed,
            block_ids=table.block_ids,
            sampling=request.sampling,
        )

    def _make_steps(
        self,
        token_counts: dict[str, int],
        added: dict[str, pb.NewSequence],
        appended: dict[str, list[int]],
    ) -> tuple[list[pb.Step], list[list[_Row]]]:
        """Mostly one step. But vLLM lets a request hit blocks that an earlier row of the same
        batch fills, as with n > 1, and the daemon shares only blocks that are already computed.
        """
        steps: list[pb.Step] = []
        rows: list[list[_Row]] = []
        new_bytes: dict[int, int] = {}
        filled_by: dict[int, int] = {}  # block id to step index
        for request_id, count in token_counts.items():
            sequence_id = self._requests[request_id].sequence_id
            table, blocks = self._tables[sequence_id], appended.get(request_id, ())
            first = table.computed // self._block_size
            index = 0
            if new := added.get(request_id):
                hits = table.block_ids[:first]
                index = max((filled_by.get(block, -1) for block in hits), default=-1) + 1
                size = new.ByteSize()
                while index in new_bytes and new_bytes[index] + size > self._max_new_bytes:
                    index += 1
                new_bytes[index] = new_bytes.get(index, 0) + size
            if index == len(steps):
                steps.append(pb.Step())
                rows.append([])

            step = steps[index]
            if new:
                step.new_sequences.append(new)
            step.sequence_ids.append(sequence_id)
            step.token_counts.append(count)
            step.new_block_counts.append(len(blocks))
            step.new_block_ids.extend(blocks)
            rows[index].append(_Row(request_id, table, first))
            table.block_ids += blocks
            table.computed += count
            for block in table.block_ids[first : table.computed // self._block_size]:
                filled_by[block] = index
        return steps, rows


def _daemon_blocks(groups: tuple[list[int]]) -> list[int]:
    """vLLM's block 0 is a placeholder that full attention never uses, so its ids start at 1."""
    (block_ids,) = groups
    return [block_id - 1 for block_id in block_ids]


def _vllm_blocks(block_ids: list[int]) -> list[int]:
    return [block_id + 1 for block_id in block_ids]


def _logprob_table(entries: dict[int, pb.Logprobs], sampled: list[list[int]]) -> LogprobsLists:
    """A row for each request, with the sampled token first. vLLM reads only what it asked for."""
    shape = len(sampled), 1 + max(len(entry.top_token_ids) for entry in entries.values())
    token_ids, logprobs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    ranks = np.zeros(len(sampled), np.int32)
    for row, entry in entries.items():
        width = 1 + len(entry.top_token_ids)
        token_ids[row, :width] = [*sampled[row], *entry.top_token_ids]
        logprobs[row, :width] = [entry.logprob, *entry.top_logprobs]
        ranks[row] = entry.rank
    return LogprobsLists(token_ids, logprobs, ranks)
