"""Backends that stand for a device that is not here, and for its faults."""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from enum import IntEnum
from pathlib import Path

import numpy as np
import torch

from stepring.v1 import executor_pb2 as pb
from workers.backends.base import Backend
from workers.distributed.groups import Groups
from workers.sampling.pending import Pending


class NullBackend(Backend):
    """A device that takes `step_seconds` a pass and no CPU. Each token is the last plus one."""

    can_rejoin = True
    device = torch.device("cpu")
    spare_block = -1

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

    def leave(self):
        pass

    def rejoin(self):
        pass

    def forward(self, rows, feedback=None):
        self.forward_dummy()

    def sample(self, sequences):
        last = np.array([sequence.token_ids[-1] for sequence in sequences], np.int64)
        return Pending(self.device, torch.from_numpy((last + 1) % self.spec.vocab_size))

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
    HANG = 508  # in native code, until the `release` file exists
    CRASH = 509
    DEADLOCK = 510  # with the GIL, for good
    COMPILE = 511  # with the GIL and a core, for `busy_seconds`


class FaultyBackend(NullBackend):
    """Options: `at_load` ("die", "hang", "hang on rank 1" or "wait"), `collective`,
    `busy_seconds`, `ignore_sigterm`, `idle_threads` and `release`.

    `at_load` may also be the path of a file, and then holds whatever that file says, if it exists.
    """

    def load(self):
        if self.options.get("ignore_sigterm"):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for _ in range(self.options.get("idle_threads", 0)):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        self.groups = Groups(self.spec, self.placement)
        self.rejoin()
        fault = self.options.get("at_load", "")
        if fault.startswith("/"):
            fault = Path(fault).read_text() if Path(fault).exists() else ""
        if fault == "wait":
            while not Path(self.options["release"]).exists():
                time.sleep(0.01)
        elif fault and (fault != "hang on rank 1" or self.placement.rank == 1):
            print("opening the device")
            if fault == "die":
                os.write(2, b"driver says no")
                os._exit(3)
            time.sleep(3600)
        return super().load()

    def leave(self):
        self.groups.close()

    def rejoin(self):
        if self.options.get("collective"):
            self.groups.connect(self.spec.rendezvous, torch.device("cpu"))

    def forward(self, rows, feedback=None):
        if self.placement.rank == self.placement.world_size - 1:
            for row in rows:
                if row.sequence.computed == 0:
                    self._misbehave(row.sequence)
        if self.options.get("collective"):
            self.groups.mesh.all_reduce(torch.ones(1))
        super().forward(rows, feedback)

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
            case Fault.HANG if not Path(self.options["release"]).exists():
                print("blocked in a kernel")
                ctypes.CDLL(None).system(b"exec sleep 3600")  # it sleeps through signals
            case Fault.DEADLOCK:
                ctypes.PyDLL(None).pause()
                ctypes.PyDLL(None).pause()  # the signal that asks for its stack ends the first
            case Fault.COMPILE:
                sys.setswitchinterval(3600)
                deadline = time.monotonic() + self.options["busy_seconds"]
                while time.monotonic() < deadline:
                    pass
                sys.setswitchinterval(0.005)
            case Fault.CRASH:
                os.kill(os.getpid(), signal.SIGSEGV)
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
