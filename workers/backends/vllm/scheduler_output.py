"""Turns rows into vLLM's SchedulerOutput, as its scheduler would."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from workers.backends.vllm.blocks import RESERVED
from workers.backends.vllm.hybrid.states import States
from workers.sequence import Row, Sequence


@dataclass(slots=True)
class _Request:
    """What the worker has been told of a sequence. It feeds the sampled tokens back itself."""

    req_id: str  # never used twice, so that no one inherits the token of an id's last owner
    prompt_length: int  # all tokens that were known at its first row
    blocks: int = 0


class SchedulerOutputBuilder:
    def __init__(self, block_size: int, lookahead: int = 0, states: States | None = None) -> None:
        """A proposer writes KV for `lookahead` tokens past a row's end."""
        self._block_size, self._lookahead = block_size, lookahead
        self._states = states  # which are a second table, of one entry
        self._req_ids = map(str, itertools.count())
        self._requests: dict[int, _Request] = {}
        self._finished: set[str] = set()  # the worker hears of these with the next step
        # Options that ask vLLM to prepare nothing for its own sampler.
        self._no_sampling = SamplingParams(temperature=0)

    def req_ids(self, sequences: list[Sequence]) -> list[str]:
        return [self._requests[sequence.id].req_id for sequence in sequences]

    def by_req_id(self, sequences: Iterable[Sequence]) -> dict[str, Sequence]:
        """Those that the worker has been told of."""
        known = ((self._requests.get(sequence.id), sequence) for sequence in sequences)
        return {request.req_id: sequence for request, sequence in known if request}

    @property
    def sequence_ids(self) -> list[int]:
        return list(self._requests)

    def finish(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            if request := self._requests.pop(sequence_id, None):
                self._finished.add(request.req_id)

    def mark_delivered(self) -> None:
        """The worker has taken in the last step that was built."""
        self._finished = set()

    def build(self, rows: list[Row]) -> SchedulerOutput:
        step = SchedulerOutput.make_empty()
        step.finished_req_ids = self._finished
        step.num_common_prefix_blocks = [0, 0] if self._states else [0]
        for row in rows:
            if request := self._requests.get(row.sequence.id):
                self._continue(step, request, row)
            else:
                request = self._start(step, row)
            step.num_scheduled_tokens[request.req_id] = row.count
            if row.draft:
                step.scheduled_spec_decode_tokens[request.req_id] = list(row.draft)
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        return step

    def _start(self, step: SchedulerOutput, row: Row) -> _Request:
        sequence = row.sequence
        request = self._requests[sequence.id] = _Request(
            next(self._req_ids), len(sequence.token_ids)
        )
        state = ([self._states.slots[sequence.id]],) if self._states else ()
        step.scheduled_new_reqs.append(
            NewRequestData(
                req_id=request.req_id,
                prompt_token_ids=sequence.token_ids.copy(),
                mm_features=[image.feature for image in sequence.images],
                sampling_params=self._no_sampling,
                pooling_params=None,
                block_ids=(self._new_blocks(request, row) or [], *state),
                num_computed_tokens=sequence.computed,
                lora_request=sequence.adapter.weights.request if sequence.adapter else None,
            )
        )
        return request

    def _continue(self, step: SchedulerOutput, request: _Request, row: Row) -> None:
        sequence, cached = row.sequence, step.scheduled_cached_reqs
        blocks = self._new_blocks(request, row)
        cached.req_ids.append(request.req_id)
        tables = (blocks, []) if self._states else (blocks,)
        cached.new_block_ids.append(tables if blocks else None)
        cached.num_computed_tokens.append(sequence.computed)
        cached.num_output_tokens.append(len(sequence.token_ids) - request.prompt_length)
        # With overlap the worker keeps only placeholders, and reads this if the row sat out a pass.
        cached.all_token_ids[request.req_id] = sequence.token_ids

    def _new_blocks(self, request: _Request, row: Row) -> list[int] | None:
        """Only those that the row reaches: a longer table could overflow the worker's."""
        sequence = row.sequence
        end, size = sequence.computed + row.count, self._block_size
        needed = -(-end // size)
        if self._lookahead:
            ahead = -(-min(end + self._lookahead, sequence.max_length) // size)
            needed = max(needed, min(ahead, len(sequence.block_ids)))
        if needed <= request.blocks:
            return None
        # By index, so that a short table raises here. vLLM would write to its block 0.
        blocks = [sequence.block_ids[i] + RESERVED for i in range(request.blocks, needed)]
        request.blocks = needed
        return blocks
