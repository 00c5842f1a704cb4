"""Waiting, closing and limits, within one process."""

import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shm import MessageTooLarge, PeerGone, Reader, Ring, RingError, Writer
from tests.shm import layout


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


def test_the_largest_message_passes_and_a_larger_one_is_refused(make_ring, pool):
    ring = make_ring(1 << 22)
    writer, reader = Writer(ring), Reader(ring)
    with pytest.raises(MessageTooLarge, match="256 MiB"):
        writer.send(bytes((256 << 20) + 1), 0)
    largest = bytes(256 << 20)
    result = pool.submit(reader.recv, 60)
    writer.send(largest, 60)
    assert result.result() == largest
    writer.send(b"small", 0)
    assert reader.recv(0) == b"small"


@pytest.mark.parametrize("size", [5000, 50_000])
def test_a_receive_that_times_out_mid_message_resumes(make_ring, pool, size):
    ring = make_ring(256, readers=2)
    message = os.urandom(size)
    writer, impatient, late = Writer(ring), Reader(ring, 0), Reader(ring, 1)
    pool.submit(writer.send, message, 10)
    layout.wait_until_asleep(ring, layout.WRITER)
    with pytest.raises(TimeoutError, match="reader 0 of ring 'test'"):
        impatient.recv(0.01)
    other = pool.submit(late.recv, 10)
    assert impatient.recv(10) == other.result() == message


@pytest.mark.parametrize("size", [5, 20_000])
def test_a_long_message_that_was_given_up_leaves_no_trace_in_the_next(make_ring, size):
    ring = make_ring(1 << 15)
    writer, reader, message = Writer(ring), Reader(ring), os.urandom(size)
    with pytest.raises(TimeoutError):
        writer.send(bytes(100_000), 0)
    with pytest.raises(TimeoutError):
        reader.recv(0)
    writer.send(message, 0)
    assert reader.recv(0) == message


def test_an_idle_reader_sleeps_until_its_deadline(make_ring):
    reader = Reader(make_ring())
    started, cpu = time.monotonic(), time.thread_time()
    switches = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    with pytest.raises(TimeoutError):
        reader.recv(0.5)
    assert time.monotonic() - started >= 0.5
    assert time.thread_time() - cpu < 0.05
    assert 1 <= resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - switches < 20


@pytest.mark.parametrize("timeout", [-1, float("nan")])
def test_a_senseless_timeout_does_not_wait(make_ring, timeout):
    with pytest.raises(TimeoutError):
        Reader(make_ring()).recv(timeout)


def test_closing_a_reader_fails_the_writer_that_it_holds_up(make_ring, pool):
    ring = make_ring(readers=2)
    reader = Reader(ring, 1)
    result = pool.submit(Writer(ring).send, bytes(5000), 10)
    layout.wait_until_asleep(ring, layout.WRITER)
    reader.close()
    with pytest.raises(PeerGone, match=r"reader 1 .* closed"):
        result.result()


def test_evicting_a_reader_that_never_came_frees_the_writer(make_ring, pool):
    ring = make_ring(readers=2)
    result = pool.submit(Reader(ring, 0).recv, 10)
    pool.submit(Writer(ring).send, bytes(5000), 10)
    layout.wait_until_asleep(ring, layout.WRITER)
    ring.evict(1)
    assert result.result() == bytes(5000)
    with pytest.raises(RingError, match="evicted"):
        Reader(ring, 1)


def test_an_evicted_reader_gets_no_overwritten_data(make_ring):
    ring = make_ring()
    writer, reader = Writer(ring), Reader(ring)
    ring.evict(0)
    writer.send(bytes(5000), 10)
    with pytest.raises(RingError, match="evicted"):
        reader.recv(0)


def test_closing_a_ring_ends_a_wait_and_releases_everything(pool):
    ring = Ring.create("closing", 1024)
    reader = Reader(ring)
    result = pool.submit(reader.recv, 60)
    layout.wait_until_asleep(ring, 0)
    ring.close()
    ring.close()
    with pytest.raises(RingError, match="closed"):
        result.result(10)
    assert not any(Path(f"/proc/self/fd/{fd}").exists() for fd in ring.fds)
    assert "memfd:closing" not in Path("/proc/self/maps").read_text()
    for use in (lambda: reader.recv(0), lambda: Writer(ring)):
        with pytest.raises(RingError, match="closed"):
            use()
