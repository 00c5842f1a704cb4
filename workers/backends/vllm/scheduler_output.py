"""Turns rows into vLLM's SchedulerOutput, and runs it on the worker."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

from workers.backends.vllm.blocks import RESERVED
from workers.backends.vllm.hooks import SamplerHook, SlotHook, skip_output_copy
from workers.sampling import Sampler
from workers.sampling.feedback import Feedback
from workers.sampling.pending import Pending
from workers.sequence import Row, Sequence


@dataclass(slots=True)
class _Request:
    """What the worker has been told of a sequence. It feeds the sampled tokens back itself."""

    name: str  # never used twice, so that no one inherits the token of an id's last owner
    prompt_length: int  # all tokens that were known at its first row
    blocks: int = 0


class SchedulerOutputBuilder:
    def __init__(
        self, worker: WorkerWrapperBase, sampler: Sampler, device: torch.device, block_size: int
    ) -> None:
        self._worker, self._runner = worker, worker.model_runner
        self._sampler = sampler
        self._device = device
        self._block_size = block_size
        self._names = map(str, itertools.count())
        self._requests: dict[int, _Request] = {}
        self._finished: set[str] = set()  # the worker hears of these with the next step
        self._sampling = SamplerHook(self._runner, sampler)
        self._slots = SlotHook(self._runner)
        skip_output_copy(self._runner)
        # Options that ask vLLM to prepare nothing for its own sampler.
        self._no_sampling = SamplingParams(temperature=0)

    def forward(self, rows: list[Row], feedback: Feedback | None) -> None:
        self._slots.watched = None
        if feedback and feedback.may_stop:
            self._slots.watched = feedback, self._named(feedback.sequences)
        with self._forgetting_on_error():
            self._worker.execute_model(self._schedule(rows))
        self._finished = set()

    def sample(self, sequences: list[Sequence]) -> Pending:
        self._sampling.wanted = sequences, self._named(sequences)
        with self._forgetting_on_error():
            self._worker.sample_tokens(None)
        draw = self._sampling.draw
        return Pending(self._device, draw.tokens, draw) if draw else Pending(self._device)

    def forward_dummy(self) -> None:
        # vllm-ascend's dummy pass does not itself wait until its staging buffers have been read.
        with self._runner.synchronize_input_prep() if self._device.type == "npu" else nullcontext():
            self._worker.execute_dummy_batch()

    def release(self, sequence_ids: list[int]) -> None:
        self._sampler.release(sequence_ids)
        for sequence_id in sequence_ids:
            if request := self._requests.pop(sequence_id, None):
                self._finished.add(request.name)

    @contextmanager
    def _forgetting_on_error(self) -> Iterator[None]:
        """The worker may have taken in any part of the step. It will be told all again."""
        try:
            yield
        except BaseException:
            self.release(list(self._requests))
            raise

    def _named(self, sequences: list[Sequence]) -> list[str]:
        return [self._requests[sequence.id].name for sequence in sequences]

    def _schedule(self, rows: list[Row]) -> SchedulerOutput:
        step = SchedulerOutput.make_empty()
        step.finished_req_ids = self._finished
        step.num_common_prefix_blocks = [0]
        for row in rows:
            if request := self._requests.get(row.sequence.id):
                self._continue(step, request, row)
            else:
                request = self._start(step, row)
            step.num_scheduled_tokens[request.name] = row.count
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        return step

    def _start(self, step: SchedulerOutput, row: Row) -> _Request:
        sequence = row.sequence
        request = self._requests[sequence.id] = _Request(next(self._names), len(sequence.token_ids))
        step.scheduled_new_reqs.append(
            NewRequestData(
                req_id=request.name,
                prompt_token_ids=sequence.token_ids.copy(),
                mm_features=[],
                sampling_params=self._no_sampling,
                pooling_params=None,
                block_ids=(self._new_blocks(request, row) or [],),
                num_computed_tokens=sequence.computed,
                lora_request=sequence.adapter.weights.request if sequence.adapter else None,
            )
        )
        return request

    def _continue(self, step: SchedulerOutput, request: _Request, row: Row) -> None:
        sequence, cached = row.sequence, step.scheduled_cached_reqs
        blocks = self._new_blocks(request, row)
        cached.req_ids.append(request.name)
        cached.new_block_ids.append((blocks,) if blocks else None)
        cached.num_computed_tokens.append(sequence.computed)
        cached.num_output_tokens.append(len(sequence.token_ids) - request.prompt_length)
        # With overlap the worker keeps only placeholders, and reads this if the row sat out a pass.
        cached.all_token_ids[request.name] = sequence.token_ids

    def _new_blocks(self, request: _Request, row: Row) -> list[int] | None:
        """Only those that the row reaches: a longer table could overflow the worker's."""
        sequence = row.sequence
        needed = -(-(sequence.computed + row.count) // self._block_size)
        if needed == request.blocks:
            return None
        # By index, so that a short table raises here. vLLM would write to its block 0.
        blocks = [sequence.block_ids[i] + RESERVED for i in range(request.blocks, needed)]
        request.blocks = needed
        return blocks
