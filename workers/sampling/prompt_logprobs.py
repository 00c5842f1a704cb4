"""The log-probabilities of prompts' tokens, from a few rows of logits at a time."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from stepring.v1.executor_pb2 import PromptLogprobs
from stepring.v1.worker_pb2 import Spec
from workers.platform.tensors import upload
from workers.sampling import logprobs, reference
from workers.sampling.pending import download
from workers.sequence import Row, Sequence


class Span(NamedTuple):
    sequence: Sequence
    positions: range  # of the prompt's tokens that get an entry
    offset: int  # of the token before the first of them, when the pass's rows lie end to end


class PromptScores:
    """Of one pass. They are on the host once that pass is done."""

    def __init__(self, spans: list[Span], columns: list[Tensor]) -> None:
        self._spans, self._columns = spans, list(map(download, columns))

    def messages(self) -> list[PromptLogprobs]:
        rows, messages = zip(*(each.tolist() for each in self._columns), strict=True), []
        for sequence, positions, _ in self._spans:
            message = PromptLogprobs(sequence_id=sequence.id, position=positions.start)
            count = sequence.sampling.prompt_logprobs
            for logprob, rank, ids, top in islice(rows, len(positions)):
                message.entries.add(
                    logprob=logprob, rank=rank, top_token_ids=ids[:count], top_logprobs=top[:count]
                )
            messages.append(message)
        return messages


def score_prompts(
    rows: list[Row], logits_after: Callable[[list[int]], Tensor], spec: Spec, reports: bool
) -> PromptScores | None:
    """Never waits for the device. A rank that does not report only enters the collectives."""
    if not (spans := _spans(rows)):
        return None
    offsets = [span.offset + index for span in spans for index in range(len(span.positions))]
    targets = [span.sequence.token_ids[at] for span in spans for at in span.positions]
    most = min(max(span.sequence.sampling.prompt_logprobs for span in spans), spec.vocab_size)
    # As many as the sampler has memory for.
    each = min(spec.limits.max_step_sequences, reference.slice_rows(spec.vocab_size))
    parts = []
    for start in range(0, len(offsets), each):
        logits = logits_after(offsets[start : start + each])
        if reports:
            tokens = upload(targets[start : start + each], logits.device)
            parts.append(logprobs.of_tokens(logits, tokens, most))
    columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    return PromptScores(spans, columns) if reports else None


def _spans(rows: list[Row]) -> list[Span]:
    spans, offset = [], 0
    for row in rows:
        sequence = row.sequence
        first = sequence.computed + 1
        if first < sequence.prompt_length and sequence.sampling.HasField("prompt_logprobs"):
            end = min(first + row.count, sequence.prompt_length)
            spans.append(Span(sequence, range(first, end), offset))
        offset += row.count
    return spans
