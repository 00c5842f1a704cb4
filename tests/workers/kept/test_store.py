"""What a daemon holds for a rank, as its workers come and go."""

import asyncio
import os
import signal
import socket

from executor.pool.kept import KeptDescriptors
from stepring._shared.descriptors import MAX_FDS
from workers.store import Store


def during_a_life(kept, work):
    """The daemon's loop does not get a turn."""

    async def lend():
        with kept.lent() as fd:
            return work(fd)

    return asyncio.run(lend())


def killed_after(kept, work):
    def live(fd):
        if not (pid := os.fork()):
            try:
                work(Store(socket.socket(fileno=fd)))
            finally:
                os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(pid, 0)

    during_a_life(kept, live)


def next_store(kept):
    return during_a_life(kept, lambda fd: Store(socket.socket(fileno=os.dup(fd))))


def test_a_change_outlives_a_worker_that_the_daemon_never_heard_from():
    def work(store):
        store.segment("kv/counts", 8).memory[:2] = b"kv"
        store.write("weights/index", b"index")
        store.write("lora/a", b"gone")
        store.drop("lora/a")
        for start in range(0, MAX_FDS + 50, 50):  # more than one message hands on
            store.change({f"lora/{start + n}": os.memfd_create("") for n in range(50)})

    killed_after(kept := KeptDescriptors(), work)
    store = next_store(kept)
    memory, found = store.segment("kv/counts", 8)
    assert (memory[:3], found) == (b"kv\0", True)
    assert (store.read("weights/index"), store.read("lora/a")) == (b"index", None)

    kept.discard(weights=False)
    assert len(next_store(kept).names()) == 351
    kept.discard(weights=True)
    assert next_store(kept).names() == next_store(kept).names("lora/")
