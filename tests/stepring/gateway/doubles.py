"""A device that is much faster than this machine's, for answers of a size that only it reaches."""

import random
import time
from pathlib import Path

import torch

from stepring.v1 import executor_pb2 as pb
from tests.doubles import NullBackend
from workers.sampling.pending import Pending


class ScoringBackend(NullBackend):
    """It also gives logprobs, which mean nothing."""

    def sample(self, sequences):
        return _Scored(super().sample(sequences), sequences)


class _Scored(Pending):
    SCORES = sorted((-20 * random.random() for _ in range(20)), reverse=True)

    def __init__(self, pending, sequences):
        super().__init__(NullBackend.device, pending.tokens)
        self._counts = {
            each.id: each.sampling.logprobs
            for each in sequences
            if each.sampling.HasField("logprobs")
        }

    def result(self):
        sampled = super().result()
        for id_, count in self._counts.items():
            sampled.logprobs[id_] = pb.Logprobs(
                sequence_id=id_,
                logprob=self.SCORES[0],
                top_token_ids=range(300, 300 + count),
                top_logprobs=self.SCORES[:count],
            )
        return sampled


class WordyBackend(NullBackend):
    """Its tokens are random, and as in text the nth is about n times as rare as the first.

    It runs no pass while the file exists that the option `gate` names.
    """

    PAST_THE_BYTES = 300

    def forward_dummy(self):
        while Path(self.options["gate"]).exists():
            time.sleep(0.01)
        super().forward_dummy()

    def sample(self, sequences):
        ranks = (self.spec.vocab_size - self.PAST_THE_BYTES - 1) ** torch.rand(len(sequences))
        return Pending(self.device, self.PAST_THE_BYTES + ranks.long())
