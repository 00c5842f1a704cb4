"""Rings between real processes, some of which die."""

import hashlib
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shm import PeerGone, Reader, RingError, Writer
from tests.shm import layout

DIGEST_UNTIL_CLOSED = """
    import hashlib
    reader, digest = Reader(ring, {index}), hashlib.sha256()
    try:
        for count in range(10**9):
            if count == {dies_after}:
                os.kill(os.getpid(), signal.SIGKILL)
            digest.update(hashlib.sha256(reader.recv(10)).digest())
    except PeerGone:
        print(digest.hexdigest())
"""


@pytest.mark.parametrize("seed", range(3))
def test_survivors_get_every_message_when_a_reader_is_killed(make_ring, spawn, seed):
    rng = random.Random(seed)
    messages = [rng.randbytes(rng.choice([0, 1, 100, 1000, 9000])) for _ in range(100)]
    victim, dies_after = rng.randrange(3), rng.randrange(50)
    ring = make_ring(4096, readers=3)
    ends_at = [dies_after if index == victim else -1 for index in range(3)]
    children = [
        spawn(ring, DIGEST_UNTIL_CLOSED.format(index=i, dies_after=ends_at[i])) for i in range(3)
    ]
    writer, evicted = Writer(ring), []
    for message in messages:
        try:
            writer.send(message, 10)
        except PeerGone as error:
            evicted.append(error.reader)
            ring.evict(error.reader)
            writer.send(message, 10)
    writer.close()

    assert evicted == [victim]
    digest = hashlib.sha256(b"".join(hashlib.sha256(m).digest() for m in messages)).hexdigest()
    outputs = [child.stdout.read().strip() for child in children]
    assert outputs == ["" if i == victim else digest for i in range(3)]


def test_messages_wait_for_a_reader_that_has_not_attached(make_ring, spawn):
    ring = make_ring()
    writer = Writer(ring)
    writer.send(b"early", 0)
    with pytest.raises(TimeoutError):
        writer.send(bytes(2000), 0.01)
    child = spawn(ring, "r = Reader(ring); print(r.recv(10), r.recv(10))")
    writer.send(b"late" * 50, 10)
    assert child.stdout.read() == f"{b'early'} {b'late' * 50}\n"


def test_a_sleeping_reader_notices_an_unreaped_writer(make_ring, spawn):
    ring = make_ring()
    child = spawn(ring, "Writer(ring); hang()")
    with ThreadPoolExecutor() as pool:
        result = pool.submit(Reader(ring).recv, 60)
        layout.wait_until_asleep(ring, 0)
        child.kill()
        with pytest.raises(PeerGone, match=rf"writer of ring 'test' \(pid {child.pid}\) died"):
            result.result(10)


def test_a_killed_writer_leaves_its_whole_messages_and_no_others(make_ring, spawn):
    ring = make_ring()
    child = spawn(ring, "w = Writer(ring); w.send(b'last', 0); w.send(bytes(5000), 60)")
    layout.wait_until_asleep(ring, layout.WRITER)
    child.kill()
    child.wait()
    reader = Reader(ring)
    assert reader.recv(0) == b"last"
    with pytest.raises(PeerGone, match="died"):
        reader.recv(0)


def test_a_forked_child_does_not_keep_a_dead_writer_alive(make_ring, spawn):
    ring = make_ring()
    child = spawn(ring, "Writer(ring); sys.stdin.read() if os.fork() else hang()")
    child.kill()
    with pytest.raises(PeerGone):
        Reader(ring).recv(10)


def test_a_stopped_writer_is_not_dead_and_keeps_its_slot(make_ring, spawn):
    ring = make_ring()
    child = spawn(ring, "Writer(ring); hang()")
    child.send_signal(signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    with pytest.raises(TimeoutError):
        Reader(ring).recv(0.01)
    with pytest.raises(RingError, match="already taken"):
        Writer(ring)


def test_attach_keeps_the_descriptors_from_grandchildren(make_ring, spawn):
    child = spawn(make_ring(), "print([os.get_inheritable(fd) for fd in ring.fds])")
    assert child.stdout.read() == "[False, False, False]\n"


def test_signal_handlers_run_during_a_wait_which_then_goes_on(make_ring, spawn):
    ring = make_ring()
    code = """
        signal.signal(signal.SIGUSR1, lambda *_: print("handled", flush=True))
        print(Reader(ring).recv(60))
    """
    child = spawn(ring, code)
    layout.wait_until_asleep(ring, 0)
    child.send_signal(signal.SIGUSR1)
    assert child.stdout.readline() == "handled\n"
    Writer(ring).send(b"after", 0)
    assert child.stdout.readline() == "b'after'\n"


def test_a_ring_has_no_name_in_the_file_system(make_ring, spawn):
    child = spawn(make_ring(), "Reader(ring); hang()")
    mappings = Path(f"/proc/{child.pid}/maps").read_text()
    assert "/memfd:test (deleted)" in mappings
    assert "/dev/shm" not in mappings
