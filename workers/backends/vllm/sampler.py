"""Puts stepring's sampler in the place of vLLM's.

vLLM's seeded generators restart when a request is added again, and so would change its tokens after
a preemption. The model runners of cpu, cuda and npu all call their `sampler` as it is called here,
and keep the tokens that it returns as the next step's input.
"""

from typing import Any

import numpy as np
import torch
from vllm.distributed import get_tp_group
from vllm.v1.outputs import SamplerOutput

from workers.device import upload
from workers.sampling import sample
from workers.sequence import Sampled, Sequence


class Sampler:
    def __init__(self, model_runner: Any) -> None:
        self._runner = model_runner
        self.sequences: list[Sequence] = []  # those to sample for in the next call
        self.sampled = Sampled([])  # by the latest call

    def __call__(self, logits: torch.Tensor, sampling_metadata: object) -> SamplerOutput:
        """`logits` has the whole vocabulary on every rank, and its rows in the runner's order."""
        batch = self._runner.input_batch
        places = [batch.req_id_to_index[str(sequence.id)] for sequence in self.sequences]
        if places != list(range(len(logits))):
            logits = logits[upload(places, logits.device)]
        self.sampled = sample(logits, self.sequences)
        self._agree(logits.device)

        # The runner discards the tokens of unfinished prompts.
        tokens = [0] * batch.num_reqs
        for place, token in zip(places, self.sampled.token_ids, strict=True):
            tokens[place] = token
        column = upload(tokens, logits.device, np.int32)[:, None]
        return SamplerOutput(sampled_token_ids=column, logprobs_tensors=None)

    def _agree(self, device: torch.device) -> None:
        """The ranks' logits are equal to the bit, but a draw involves sums that need not be."""
        group = get_tp_group()
        if group.world_size > 1 and any(s.sampling.temperature for s in self.sequences):
            tokens = upload(self.sampled.token_ids, device, np.int32)
            self.sampled.token_ids = group.broadcast(tokens).tolist()
