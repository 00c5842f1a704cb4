"""Turns the daemon's results into what vLLM expects of a model runner."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from stepring.v1 import executor_pb2 as pb
from stepring.vllm.request_state import RequestState, Row
from stepring.vllm.steps import Batch


@dataclass
class StepOutput(ModelRunnerOutput):  # type: ignore[misc]
    rows: list[Row] = field(default_factory=list)
    answered: int = 0  # leading rows; an interruption has taken the rest
    news: pb.StepResult = field(default_factory=pb.StepResult)  # what goes by sequence id


def to_output(batch: Batch, results: list[pb.StepResult]) -> StepOutput:
    """Takes a result for each of the batch's leading messages."""
    sampled: list[list[int]] = []
    news = pb.StepResult()
    for result in results:
        tokens = iter(result.token_ids)
        sampled += [list(itertools.islice(tokens, count)) for count in result.token_counts]
        news.MergeFrom(result)
    answered = len(sampled)
    sampled += [[] for _ in batch.rows[answered:]]
    request_ids = [row.req_state.request.request_id for row in batch.rows]
    return StepOutput(
        rows=batch.rows,
        answered=answered,
        news=news,
        req_ids=request_ids,
        req_id_to_index={id_: index for index, id_ in enumerate(request_ids)},
        sampled_token_ids=sampled,
        logprobs=_sample_logprobs(batch.rows, sampled, news.logprobs) if news.logprobs else None,
    )


def keep_prompt_logprobs(req_state: RequestState, chunk: pb.PromptLogprobs) -> None:
    """By position, since a preemption or a fault has a chunk computed again."""
    prompt, start = req_state.request.prompt_token_ids, chunk.position
    if req_state.has_begun or not chunk.entries:
        return
    if req_state.prompt_logprobs is None:
        width = 1 + len(chunk.entries[0].top_token_ids)
        req_state.prompt_logprobs = LogprobsTensors.empty_cpu(len(prompt) - 1, width)
    end = start + len(chunk.entries)
    table = _table(prompt[start:end], chunk.entries)
    for whole, part in zip(req_state.prompt_logprobs[:3], table, strict=True):
        whole[start - 1 : end - 1] = torch.from_numpy(part)


def _sample_logprobs(
    rows: list[Row], sampled: list[list[int]], entries: Sequence[pb.Logprobs]
) -> LogprobsLists:
    asked = {entry.sequence_id for entry in entries}
    tokens = [
        each if row.sequence_id in asked else [] for row, each in zip(rows, sampled, strict=True)
    ]
    starts = list(itertools.accumulate(map(len, tokens), initial=0))
    return LogprobsLists(*_table(list(itertools.chain.from_iterable(tokens)), entries), starts)


def _table(
    tokens: list[int], entries: Sequence[pb.Logprobs]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ids, logprobs and ranks, with each row's own token first. vLLM reads what it asked for."""
    shape = len(entries), 1 + max(len(entry.top_token_ids) for entry in entries)
    token_ids, logprobs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    for row, (token, entry) in enumerate(zip(tokens, entries, strict=True)):
        width = 1 + len(entry.top_token_ids)
        token_ids[row, :width] = [token, *entry.top_token_ids]
        logprobs[row, :width] = [entry.logprob, *entry.top_logprobs]
    return token_ids, logprobs, np.array([entry.rank for entry in entries], np.int32)
