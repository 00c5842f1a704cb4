"""Where stepring reaches into a pass of vLLM's model runner, the same on cpu, cuda and npu."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.outputs import SamplerOutput

from workers.platform.tensors import upload
from workers.sampling import Draw, Sampler
from workers.sampling.feedback import Feedback
from workers.sequence import Sequence


class SamplerHook:
    """Puts stepring's sampler in the place of vLLM's.

    vLLM's seeded generators restart when a request is added again, and so would change its tokens
    after a preemption. The runner keeps the tokens that this returns as the next step's input.
    """

    draw: Draw  # of the latest call

    def __init__(self, model_runner: Any, sampler: Sampler) -> None:
        self._runner, self._sampler = model_runner, sampler
        self.wanted: tuple[list[Sequence], list[str]] = [], []  # in the next call, and req_ids
        model_runner.sampler = self

    def __call__(self, logits: Tensor, sampling_metadata: object) -> SamplerOutput:
        """`logits` has the whole vocabulary on every rank, and its rows in the runner's order."""
        batch, (sequences, req_ids) = self._runner.input_batch, self.wanted
        places = [batch.req_id_to_index[req_id] for req_id in req_ids]
        if places == list(range(len(logits))):
            column = self._pick(logits, sequences)
        else:
            index = upload(places, logits.device)
            column = logits.new_zeros(batch.num_reqs, dtype=torch.int32)
            column.index_copy_(0, index, self._pick(logits.index_select(0, index), sequences))
        # The runner itself discards the tokens of unfinished prompts.
        return SamplerOutput(sampled_token_ids=column[:, None], logprobs_tensors=None)

    def _pick(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        self.draw = draw = self._sampler.draw(logits, sequences)
        tokens, group = draw.tokens.int(), get_tp_group()
        # The ranks' logits are equal to the bit, but a draw involves sums that need not be.
        if group.world_size > 1 and any(each.sampling.temperature for each in sequences):
            draw.tokens.copy_(group.broadcast(tokens))
        return tokens.clamp_(min=0)  # the next pass embeds them, also after NOT_FINITE


class SlotHook:
    """Keeps a row that was launched past its end from writing KV, as padding is kept."""

    def __init__(self, model_runner: Any) -> None:
        self._runner, tables = model_runner, model_runner.input_batch.block_table
        self.watched: tuple[Feedback, list[str]] | None = None  # with its sequences' req_ids
        self._compute, tables.compute_slot_mapping = tables.compute_slot_mapping, self

    def __call__(self, *arguments: Any, **options: Any) -> None:
        self._compute(*arguments, **options)
        if self.watched:
            (feedback, req_ids), batch = self.watched, self._runner.input_batch
            offsets = self._runner.query_start_loc.np[
                [batch.req_id_to_index[each] for each in req_ids]
            ]
            for table in batch.block_table.block_tables:
                feedback.mask_stopped_slots(table.slot_mapping.gpu, offsets, PAD_SLOT_ID)
            self.watched = None


def expose_norm_overflow(model_runner: Any) -> None:
    """A norm whose squares add up to infinity gives zeros, so such a row's logits become NaN."""
    model = model_runner.get_model()
    compute_logits = model.compute_logits

    def checked(normed: Tensor, *arguments: Any, **options: Any) -> Any:
        is_blank = (normed == 0).all(dim=-1, keepdim=True)
        return compute_logits(normed.masked_fill(is_blank, math.nan), *arguments, **options)

    model.compute_logits = checked


class _NoOutput:
    sampled_token_ids_cpu = async_copy_ready_event = None

    def __init__(self, **_: object) -> None:
        pass


def skip_output_copy(model_runner: Any) -> None:
    """With async scheduling, vLLM would bring the tokens to the host too, on a further stream."""
    for each in type(model_runner).__mro__:
        if hasattr(module := sys.modules[each.__module__], "AsyncGPUModelRunnerOutput"):
            module.AsyncGPUModelRunnerOutput = _NoOutput  # type: ignore[attr-defined]
