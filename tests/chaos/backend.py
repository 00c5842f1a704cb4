"""The two backends, which also raise, hang or die when a file tells them to."""

import faulthandler
import os
import signal
import time

import torch

from tests.chaos.mailbox import STACKS_SIGNAL, Mailbox
from workers.backends.torch import TorchBackend
from workers.backends.vllm import VllmBackend
from workers.platform.tensors import upload

LINGER_SECONDS = 0.3
SIGN = -(2**31)


class Obedient:
    def __init__(self, spec, placement):
        super().__init__(spec, placement)
        self._mailbox = Mailbox(os.environ["CHAOS_MAILBOX"])
        self._held = set()
        self._block_tokens = 0  # until it serves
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
        self._block_tokens = 0
        kv = super().allocate(device_blocks)
        self._block_tokens = kv.block_size
        return kv

    def forward(self, rows, feedback=None):
        # A dummy batch has the id 0, and is never released.
        self._hold(self._held | {row.sequence.id for row in rows if row.sequence.id})
        tears = self._obey("forward") == "tear" if rows[0].sequence.id else False
        if tears:
            tables = (row.sequence.block_ids for row in rows)
            block_ids = sorted({block for table in tables for block in table})
            before = super().read_blocks(block_ids).cpu()
        super().forward(rows, feedback)
        if tears:
            self._die_in_the_write(block_ids, before, super().read_blocks(block_ids).cpu())

    def sample(self, *arguments):
        pending = super().sample(*arguments)
        self._obey("sampled")
        return pending

    def read_blocks(self, block_ids):
        if self._block_tokens:
            self._obey("read")
        return super().read_blocks(block_ids)

    def write_blocks(self, block_ids, data):
        if self._block_tokens and self._obey("write") == "tear":
            self._die_in_the_write(block_ids, super().read_blocks(block_ids).cpu(), data.cpu())
        super().write_blocks(block_ids, data)

    def check_weights(self, *arguments):
        self._obey("check")
        return super().check_weights(*arguments)

    def update_weights(self, *arguments):
        self._obey("update")
        result = super().update_weights(*arguments)
        self._obey("updated")
        return result

    def settle_weights(self, *arguments):
        self._obey("settle")
        return super().settle_weights(*arguments)

    def release(self, sequence_ids):
        self._hold(self._held - set(sequence_ids))
        super().release(sequence_ids)

    def _die_in_the_write(self, block_ids, before, after):
        """Of the numbers that it changes, half keep their old value, and half get a wrong one."""
        old, new = before.contiguous().view(torch.int32), after.contiguous().view(torch.int32)
        torn = torch.where(old == new, old, new ^ SIGN)
        torn[:, ::2] = old[:, ::2]
        super().write_blocks(block_ids, torn.view(torch.uint8))
        super().read_blocks(block_ids).cpu()  # a device has then done it
        os.kill(os.getpid(), signal.SIGKILL)

    def _hold(self, sequences):
        if bool(sequences) != bool(self._held):
            self._mailbox.set_holding(os.getpid(), bool(sequences))
        self._held = sequences

    def _obey(self, stage):
        """Returns the order, which may be the caller's to carry out."""
        match order := self._mailbox.take(stage, os.getpid()):
            case "raise":
                raise ValueError(f"a kernel went wrong at {stage}")
            case "spoil":
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "linger":
                time.sleep(LINGER_SECONDS)
            case "wait":
                self._mailbox.wait_at_gate()
            case "hang":
                time.sleep(3600)
            case "spoil later":
                torch.ones(1, device=self.device).index_select(0, upload([1], self.device))
            case "hang later":
                from tests.queued.worker import install

                install().launch(lambda: time.sleep(3600))
        return order


class ChaosBackend(Obedient, TorchBackend):
    pass


class ChaosVllmBackend(Obedient, VllmBackend):
    pass
