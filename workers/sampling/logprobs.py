"""Log-probabilities as the model gave them: computed on the device, and read out later."""

from typing import Any

import torch
from torch import Tensor

from stepring.v1.executor_pb2 import Logprobs
from workers.platform.tensors import upload
from workers.sampling.reference import slice_rows
from workers.sequence import Sequence


def columns(logits: Tensor, tokens: Tensor, asking: dict[int, Sequence]) -> list[Tensor]:
    """For those rows: the token's log-probability and rank, and the best ids and their values."""
    most = min(max(s.sampling.logprobs for s in asking.values()), logits.shape[1])
    index, rows = upload(list(asking), logits.device), slice_rows(logits.shape[1])
    parts = [
        _part(logits, tokens, index[at : at + rows], most) for at in range(0, len(index), rows)
    ]
    return parts[0] if len(parts) == 1 else [torch.cat(each) for each in zip(*parts, strict=True)]


def _part(logits: Tensor, tokens: Tensor, index: Tensor, most: int) -> list[Tensor]:
    logprobs = logits.index_select(0, index).float().log_softmax(dim=1)
    chosen = logprobs.gather(1, tokens.index_select(0, index).clamp_(min=0)[:, None])
    ranks = (logprobs > chosen).sum(dim=1, dtype=torch.int32) + 1
    top = logprobs.topk(most, dim=1)
    return [chosen[:, 0], ranks, top.indices, top.values]


def entries(sequences: list[Sequence], values: list[list[Any]]) -> dict[int, Logprobs]:
    return {
        sequence.id: Logprobs(
            sequence_id=sequence.id,
            logprob=logprob,
            rank=rank,
            top_token_ids=ids[: sequence.sampling.logprobs],
            top_logprobs=top[: sequence.sampling.logprobs],
        )
        for sequence, logprob, rank, ids, top in zip(sequences, *values, strict=True)
    }
