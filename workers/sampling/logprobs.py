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
        of_tokens(logits.index_select(0, some), tokens.index_select(0, some).clamp_(min=0), most)
        for some in torch.split(index, rows)
    ]
    return parts[0] if len(parts) == 1 else [torch.cat(each) for each in zip(*parts, strict=True)]


def of_tokens(logits: Tensor, tokens: Tensor, most: int) -> list[Tensor]:
    """The same columns, for every row."""
    logprobs = logits.float().log_softmax(dim=1)
    chosen = logprobs.gather(1, tokens[:, None])
    ranks = (logprobs > chosen).sum(dim=1, dtype=torch.int32) + 1
    top = logprobs.topk(most, dim=1)
    return [chosen[:, 0], ranks, top.indices, top.values]


def entries(asking: dict[int, Sequence], values: list[list[Any]]) -> dict[int, Logprobs]:
    return {
        row: Logprobs(
            sequence_id=sequence.id,
            logprob=logprob,
            rank=rank,
            top_token_ids=ids[: sequence.sampling.logprobs],
            top_logprobs=top[: sequence.sampling.logprobs],
        )
        for (row, sequence), logprob, rank, ids, top in zip(asking.items(), *values, strict=True)
    }
