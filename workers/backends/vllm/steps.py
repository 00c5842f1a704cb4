"""Turns rows into vLLM's SchedulerOutput, and runs it on the worker."""

from dataclasses import dataclass

from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

from workers.backends.vllm.blocks import RESERVED
from workers.backends.vllm.sampler import Sampler
from workers.sequence import Row, Sampled


@dataclass(slots=True)
class _Request:
    """What the worker has been told of a sequence. It appends the sampled tokens itself."""

    prompt_length: int  # all tokens that were known at its first row
    blocks: int = 0


class Steps:
    def __init__(self, worker: WorkerWrapperBase, block_size: int) -> None:
        self._worker = worker
        self._block_size = block_size
        self._requests: dict[int, _Request] = {}
        self._finished: set[str] = set()  # the worker hears of these with the next step
        self._sampler = worker.model_runner.sampler = Sampler(worker.model_runner)
        # Options that ask vLLM to prepare nothing for its own sampler.
        self._no_sampling = SamplingParams(temperature=0)

    def run(self, rows: list[Row]) -> Sampled:
        try:
            self._worker.execute_model(self._schedule(rows))
            self._finished = set()
            self._sampler.sequences = [row.sequence for row in rows if row.samples]
            self._worker.sample_tokens(None)
        except BaseException:
            # The worker may have taken in any part of the step. It will be told all again.
            self.release(list(self._requests))
            raise
        return self._sampler.sampled

    def release(self, sequence_ids: list[int]) -> None:
        for sequence_id in sequence_ids:
            if self._requests.pop(sequence_id, None):
                self._finished.add(str(sequence_id))

    def _schedule(self, rows: list[Row]) -> SchedulerOutput:
        step = SchedulerOutput.make_empty()
        # The worker drops these first, so an id can end and start again in one step.
        step.finished_req_ids = self._finished
        step.num_common_prefix_blocks = [0]
        for row in rows:
            name = str(row.sequence.id)
            step.num_scheduled_tokens[name] = row.count
            step.total_num_scheduled_tokens += row.count
            if row.sequence.id in self._requests:
                self._continue(step, name, row)
            else:
                self._start(step, name, row)
        return step

    def _start(self, step: SchedulerOutput, name: str, row: Row) -> None:
        sequence = row.sequence
        self._requests[sequence.id] = _Request(len(sequence.token_ids))
        step.scheduled_new_reqs.append(
            NewRequestData(
                req_id=name,
                prompt_token_ids=sequence.token_ids.copy(),
                mm_features=[],
                sampling_params=self._no_sampling,
                pooling_params=None,
                block_ids=(self._new_blocks(row),),
                num_computed_tokens=sequence.computed,
                lora_request=sequence.adapter.weights.request if sequence.adapter else None,
            )
        )

    def _continue(self, step: SchedulerOutput, name: str, row: Row) -> None:
        sequence, cached = row.sequence, step.scheduled_cached_reqs
        blocks = self._new_blocks(row)
        cached.req_ids.append(name)
        cached.new_block_ids.append((blocks,) if blocks else None)
        cached.num_computed_tokens.append(sequence.computed)
        cached.num_output_tokens.append(
            len(sequence.token_ids) - self._requests[sequence.id].prompt_length
        )

    def _new_blocks(self, row: Row) -> list[int]:
        """Only those that the row reaches: a longer table could overflow the worker's."""
        sequence, request = row.sequence, self._requests[row.sequence.id]
        needed = -(-(sequence.computed + row.count) // self._block_size)
        # By index, so that a short table raises here. vLLM would write to its block 0.
        blocks = [sequence.block_ids[i] + RESERVED for i in range(request.blocks, needed)]
        request.blocks = needed
        return blocks
