"""Backends that stand for a device that is not here, and for its faults."""

import json
import os
import signal
import threading
import time
from datetime import timedelta
from enum import IntEnum
from pathlib import Path

import torch

from stepring.v1 import executor_pb2 as pb
from workers.backends.base import Backend
from workers.sequence import Sampled


class NullBackend(Backend):
    """A device that takes `step_seconds` a pass and uses no CPU. Each token is the last plus one."""

    def __init__(self, spec, placement):
        super().__init__(spec, placement)
        self.options = json.loads(spec.backend_options or "{}")

    @classmethod
    def check(cls, findings):
        findings.spec.dtype = "float32"

    def load(self):
        by_rank = self.options.get("blocks_by_rank")
        return self._describe(
            by_rank[self.placement.rank] if by_rank else self.spec.kv_blocks or 64
        )

    def allocate(self, device_blocks):
        self.blocks = torch.zeros(device_blocks, 1024, dtype=torch.uint8)
        return self._describe(device_blocks)

    def forward(self, rows):
        self.forward_dummy()
        vocab = self.spec.vocab_size
        return Sampled([(row.sequence.token_ids[-1] + 1) % vocab for row in rows if row.samples])

    def forward_dummy(self):
        if seconds := self.options.get("step_seconds"):
            time.sleep(seconds)

    def release(self, sequence_ids):
        pass

    def read_blocks(self, block_ids):
        return self.blocks[block_ids]

    def write_blocks(self, block_ids, data):
        self.blocks[block_ids] = data

    def _describe(self, blocks):
        layout = pb.KvLayout(block_bytes=1024)
        return pb.KvInfo(block_size=self.spec.block_size or 16, device_blocks=blocks, layout=layout)


class Fault(IntEnum):
    """A prompt that starts with one of these tokens sets off that fault on the last rank."""

    RAISE = 500
    SLEEP = 501  # until the `release` file exists
    SPIN = 502  # likewise
    FLOOD = 503
    GARBAGE = 504
    THREAD_CRASH = 505
    DEVICE_ERROR = 506
    ANNOUNCE = 507


class FaultyBackend(NullBackend):
    """Options: `at_load` ("die" or "hang"), `collective`, `ignore_sigterm` and `release`."""

    def load(self):
        if self.options.get("ignore_sigterm"):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self.options.get("collective"):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            torch.distributed.init_process_group(
                "gloo",
                init_method=self.spec.rendezvous,
                rank=self.placement.rank,
                world_size=self.placement.world_size,
                timeout=timedelta(hours=1),
            )
        if fault := self.options.get("at_load"):
            print("opening the device")
            if fault == "die":
                os.write(2, b"driver says no")
                os._exit(3)
            time.sleep(3600)
        return super().load()

    def forward(self, rows):
        if self.placement.rank == self.placement.world_size - 1:
            for row in rows:
                if row.sequence.computed == 0:
                    self._misbehave(row.sequence)
        if self.options.get("collective"):
            torch.distributed.all_reduce(torch.ones(1))
        return super().forward(rows)

    def _misbehave(self, sequence):
        match token := sequence.token_ids[0]:
            case Fault.RAISE:
                raise ValueError("a kernel went wrong")
            case Fault.DEVICE_ERROR:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            case Fault.SLEEP | Fault.SPIN:
                print("blocked in a kernel")
                while not Path(self.options["release"]).exists():
                    if token == Fault.SLEEP:
                        time.sleep(0.05)
            case Fault.FLOOD:
                for number in range(100_000):
                    os.write(1, b"line %d %s end\n" % (number, b"x" * 50))
            case Fault.GARBAGE:
                os.write(1, b"half a ")
                os.write(2, b"not text: \xff\xfe\n")
                time.sleep(0.05)
                os.write(1, b"line\n" + b"y" * 300_000 + b"\n")
            case Fault.THREAD_CRASH:
                threading.Thread(target=lambda: 1 / 0).start()
            case Fault.ANNOUNCE:
                print(f"running sequence {sequence.id}")
