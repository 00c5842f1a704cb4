"""Where stepring reaches into a pass of vLLM's model runner, the same on cpu, cuda and npu."""

import math
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.outputs import SamplerOutput

from workers.platform.tensors import upload
from workers.sampling import Draw, Sampler
from workers.sampling.feedback import Feedback
from workers.sequence import Drafts, Sequence


class SamplerHook:
    """Puts stepring's sampler in the place of vLLM's.

    vLLM's seeded generators restart when a request is added again, and so would change its tokens
    after a preemption. The runner keeps the tokens that this returns as the next step's input.
    """

    draw: Draw  # of the latest call

    def __init__(self, model_runner: Any, sampler: Sampler) -> None:
        self._runner, self._sampler = model_runner, sampler
        # For the next call, with their req_ids, and their drafts if any has one.
        self.wanted: tuple[list[Sequence], list[str], Drafts | None] = [], [], None
        model_runner.sampler, model_runner.rejection_sampler = self, self._verify

    def __call__(self, logits: Tensor, sampling_metadata: object) -> SamplerOutput:
        """`logits` has the whole vocabulary on every rank, and its rows in the runner's order."""
        batch, (sequences, req_ids, _) = self._runner.input_batch, self.wanted
        places = [batch.req_id_to_index[req_id] for req_id in req_ids]
        if places == list(range(len(logits))):
            column = self._pick(logits, sequences)
        else:
            index = upload(places, logits.device)
            column = logits.new_zeros(batch.num_reqs, dtype=torch.int32)
            column.index_copy_(0, index, self._pick(logits.index_select(0, index), sequences))
        # The runner itself discards the tokens of unfinished prompts.
        return SamplerOutput(sampled_token_ids=column[:, None], logprobs_tensors=None)

    def _verify(self, metadata: object, probs: object, logits: Tensor, _: object) -> SamplerOutput:
        """In the place of vLLM's rejection sampler. A draft's logits follow those of its row."""
        batch, (sequences, req_ids, drafts) = self._runner.input_batch, self.wanted
        assert drafts
        places = np.array([batch.req_id_to_index[req_id] for req_id in req_ids])
        order, counts = places.argsort(), np.array([1 + len(draft) for draft in drafts])
        ours, theirs = counts.cumsum() - counts, (counts[order].cumsum() - counts[order])[places]
        if (ours != theirs).any():
            rows = np.arange(len(logits)) + (theirs - ours).repeat(counts)
            logits = logits.index_select(0, upload(rows, logits.device))
        tokens = self._pick(logits, sequences, drafts)
        if self._runner.speculative_config:
            kept = _accepted(tokens, ours[order], [drafts[row] for row in order])
        else:  # only a proposer reads them before the runner is told again
            kept = tokens.new_zeros(len(drafts), 1)
        return SamplerOutput(sampled_token_ids=kept, logprobs_tensors=None)

    def _pick(
        self, logits: Tensor, sequences: list[Sequence], drafts: Drafts | None = None
    ) -> Tensor:
        group = get_tp_group()
        # The ranks' logits are equal to the bit, but a draw involves sums that need not be. And
        # only the first rank follows constraints, so that no other can come to another verdict.
        is_shared = group.world_size > 1 and any(
            each.sampling.temperature or each.constraints for each in sequences
        )
        if is_shared and group.rank_in_group:
            self.draw = draw = Draw(logits.new_zeros(len(logits), dtype=torch.int64), [], {})
        else:
            self.draw = draw = self._sampler.draw(logits, sequences, drafts)
        tokens = draw.tokens.int()
        if is_shared:
            draw.tokens.copy_(group.broadcast(tokens))
        return tokens.clamp_(min=0)  # the next pass embeds them, also after NOT_FINITE


def _accepted(tokens: Tensor, starts: np.ndarray, drafts: Drafts) -> Tensor:
    """A row for each draft: its draws until the first that differs from it, and then -1."""
    width = 1 + max(map(len, drafts))
    places = np.minimum(starts[:, None] + np.arange(width), len(tokens) - 1)
    padded = [[*draft, *[-1] * (width - len(draft))] for draft in drafts]
    index, expected = upload(np.stack([places, padded]), tokens.device)
    drawn = tokens.index_select(0, index.flatten()).view(len(drafts), width)
    misses = (drawn != expected).float()  # which every device adds natively
    return drawn.masked_fill_(misses.cumsum(dim=1) > misses, -1)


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


def logits_after(
    model_runner: Any, req_ids: list[str], counts: list[int], offsets: list[int]
) -> Tensor:
    """Before the pass's sampling. `offsets` count in the order of `req_ids`, not the runner's."""
    places = [model_runner.input_batch.req_id_to_index[each] for each in req_ids]
    ends, hidden = np.cumsum(counts), model_runner.execute_model_state.hidden_states
    shifts = model_runner.query_start_loc.np[places] - (ends - counts)
    index = upload(offsets + shifts[ends.searchsorted(offsets, side="right")], hidden.device)
    logits: Tensor = model_runner.get_model().compute_logits(hidden.index_select(0, index))
    return logits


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
