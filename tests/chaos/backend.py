"""The torch backend, which also raises, lingers or hangs when a file tells it to."""

import faulthandler
import os
import time

import torch

from tests.chaos.mailbox import STACKS_SIGNAL, Mailbox
from workers.backends.torch import TorchBackend
from workers.platform.tensors import upload

LINGER_SECONDS = 0.3


class ChaosBackend(TorchBackend):
    def __init__(self, spec, placement):
        super().__init__(spec, placement)
        self._mailbox = Mailbox(os.environ["CHAOS_MAILBOX"])
        self._sequences = set()
        faulthandler.register(STACKS_SIGNAL)

    def load(self):
        self._obey("join")
        return super().load()

    def rejoin(self):
        self._obey("join")
        super().rejoin()

    def leave(self):
        self._obey("leave")
        super().leave()

    def allocate(self, device_blocks):
        self._obey("allocate")
        self._hold(set())
        return super().allocate(device_blocks)

    def forward(self, rows, feedback=None):
        self._obey("forward")
        # A dummy batch has the id 0, and is never released.
        self._hold(self._sequences | {row.sequence.id for row in rows if row.sequence.id})
        super().forward(rows, feedback)

    def sample(self, sequences):
        pending = super().sample(sequences)
        self._obey("sampled")
        return pending

    def release(self, sequence_ids):
        self._hold(self._sequences - set(sequence_ids))
        super().release(sequence_ids)

    def _hold(self, sequences):
        if bool(sequences) != bool(self._sequences):
            self._mailbox.set_holding(os.getpid(), bool(sequences))
        self._sequences = sequences

    def _obey(self, stage):
        match self._mailbox.take(stage, os.getpid()):
            case "raise":
                raise ValueError(f"a kernel went wrong at {stage}")
            case "spoil":
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            case "linger":
                time.sleep(LINGER_SECONDS)
            case "hang":
                time.sleep(3600)
            case "spoil later":
                torch.ones(1, device=self.device).index_select(0, upload([1], self.device))
            case "hang later":
                from tests.queued.worker import install

                install().launch(lambda: time.sleep(3600))
