"""Written-token counts that outlive a worker, and what of them is good after a fault.

Before a call writes a block, it leaves its id at the first slot that it writes there. The ranks may
have got any distance past the last call that all of them answered, and those marks say where each
block must be cut.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import KvCounts
from workers.backends.base import Backend
from workers.engine import state_rules
from workers.engine.non_finite import make_finite
from workers.engine.written_kv import WrittenKv
from workers.sequence import Row
from workers.store import Store


class Seal:
    """Set for as long as the counts describe the blocks, so a death at any moment is safe."""

    def __init__(self, store: Store) -> None:
        self._byte = store.segment("kv/seal", 1).memory

    def __bool__(self) -> bool:
        return bool(self._byte[0])

    def set(self, holds: bool) -> bool:
        """Returns whether it did before."""
        held, self._byte[0] = bool(self), holds
        return held


class KeptKv(WrittenKv):
    def __init__(self, kv: pb.KvInfo, store: Store, has_blocks: bool) -> None:
        """`has_blocks` says that they are as they were when the seal was last set."""
        super().__init__(kv)
        self.call_id = 0  # of the call that is running
        self._kv, found = kv, [has_blocks]

        def keep(name: str, length: int, size: int) -> memoryview:
            segment = store.segment(f"kv/{name}", length * size)
            found.append(segment.found)
            return memoryview(segment.memory)[: length * size]

        self.device = keep("device-counts", kv.device_blocks, 4).cast("I")
        self.host = keep("host-counts", kv.host_blocks, 4).cast("I")
        self._slot_marks = keep("slot-marks", kv.device_blocks * kv.block_size, 8).cast("Q")
        # Each block's latest, so that a survey reads the slots of only a few.
        self._device_marks = keep("device-marks", kv.device_blocks, 8).cast("Q")
        self._host_marks = keep("host-marks", kv.host_blocks, 8).cast("Q")
        self._seal = Seal(store)
        self._seal.set(all(found))

    def announce(self, rows: list[Row]) -> None:
        size, id_ = self._block_size, self.call_id
        slots, blocks = self._slot_marks, self._device_marks
        for row in rows:
            index, offset = divmod(row.sequence.computed, size)
            block_id = row.sequence.block_ids[index]
            slots[block_id * size + offset] = blocks[block_id] = id_
            if offset + row.count > size:
                end = index + 1 + (offset + row.count - 1) // size
                for block_id in row.sequence.block_ids[index + 1 : end]:
                    slots[block_id * size] = blocks[block_id] = id_

    def move(self, step: pb.Step) -> None:
        for block_id in step.swap_out.targets:
            self._host_marks[block_id] = self.call_id
        for block_id in (*step.swap_in.targets, *step.copy.targets):
            self._slot_marks[block_id * self._block_size] = self.call_id
            self._device_marks[block_id] = self.call_id
        super().move(step)

    @contextmanager
    def starting_with(self, counts: KvCounts) -> Iterator[None]:
        """Around the `clear` that begins an epoch."""
        self._seal.set(False)
        yield
        if counts.device:
            self.restore((counts.device, counts.host))
        self._seal.set(True)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Around a `clear` that is to leave the counts as they are."""
        held, counts = self._seal.set(False), self.snapshot()
        yield
        self.restore(counts)
        self._seal.set(held)

    def survey(self, answered: int, backend: Backend) -> KvCounts:
        """Voids what the calls after `answered` have begun to write, and gives what is left."""
        device_marks, host_marks = np.asarray(self._device_marks), np.asarray(self._host_marks)
        slot_marks = np.asarray(self._slot_marks).reshape(-1, self._block_size)
        last = np.uint64(answered)
        cut, counts = np.flatnonzero(device_marks > last), np.asarray(self.device)
        counts[cut] = np.minimum(counts[cut], (slot_marks[cut] > last).argmax(axis=1))
        np.asarray(self.host)[host_marks > last] = 0
        make_finite(backend, self._kv, cut[counts[cut] > 0].tolist())
        # The next master's ids may be lower.
        device_marks[cut] = host_marks[host_marks > last] = 0
        slot_marks[cut] = 0
        if self._kv.states or not (self._seal and answered):
            with self.starting_with(KvCounts()):
                self.clear()
            why_not = state_rules.NOT_KEPT if self._kv.states else "did not find its KV again"
            return KvCounts(why_not=why_not)
        device, host = self.snapshot()
        return KvCounts(device=device, host=host)


def as_kept(counts: KvCounts) -> pb.KeptKv:
    return pb.KeptKv(
        device_tokens=memoryview(counts.device).cast("I").tolist(),
        host_tokens=memoryview(counts.host).cast("I").tolist(),
        why_not=counts.why_not,
    )
