"""Wrong arguments, wrong descriptors and damaged memory."""

import os

import pytest

from shm import BadRing, Reader, Ring, Writer
from tests.shm import layout


def attach_copy(fds):
    return Ring.attach([os.dup(fd) for fd in fds])


@pytest.mark.parametrize(
    ("capacity", "readers", "complaint"),
    [
        (1000, 1, "power"),
        (32, 1, "power"),
        (1 << 31, 1, "power"),
        (64, 0, "1 to"),
        (64, 257, "1 to"),
    ],
)
def test_bad_sizes_are_refused(capacity, readers, complaint):
    with pytest.raises(ValueError, match=complaint):
        Ring.create("test", capacity, readers)


@pytest.mark.parametrize("index", [-1, 2])
def test_an_unknown_reader_is_refused(make_ring, index):
    ring = make_ring(readers=2)
    for use in (lambda: Reader(ring, index), lambda: ring.evict(index)):
        with pytest.raises(ValueError, match="readers 0 to 1"):
            use()


@pytest.mark.parametrize(
    ("offset", "value", "complaint"),
    [
        (layout.MAGIC, 0, "magic"),
        (layout.VERSION, 0, "version"),
        (layout.CAPACITY, 2048, "sizes"),
        (layout.CAPACITY, 0, "sizes"),
        (layout.READERS, 2**32 - 1, "sizes"),
    ],
)
def test_a_bad_header_is_refused(make_ring, offset, value, complaint):
    ring = make_ring()
    attach_copy(ring.fds).close()
    layout.poke(ring.fds[0], offset, "I", value)
    with pytest.raises(BadRing, match=complaint):
        attach_copy(ring.fds)


def test_wrong_descriptors_are_refused_and_closed(make_ring):
    fds = make_ring().fds
    before = os.listdir("/proc/self/fd")  # noqa: PTH208
    for wrong, complaint in [((), "memfd"), (fds[::-1], "memfd"), (fds[:-1], "number of desc")]:
        with pytest.raises(BadRing, match=complaint):
            attach_copy(wrong)
    with pytest.raises(BadRing, match="not open"):
        Ring.attach([10**6])
    assert os.listdir("/proc/self/fd") == before  # noqa: PTH208


@pytest.mark.parametrize("size", [0, 1 << 20])
def test_a_ring_cannot_be_resized(make_ring, size):
    with pytest.raises(PermissionError):
        os.ftruncate(make_ring().fds[0], size)


@pytest.mark.parametrize(("total", "offset"), [(2**32 - 1, 0), (200, 0), (5, 1), (0, 2**32 - 8)])
def test_a_damaged_length_is_refused(make_ring, total, offset):
    ring = make_ring()
    Writer(ring).send(b"hello", 0)
    layout.poke(ring.fds[0], layout.data_offset(readers=1), "II", total, offset)
    with pytest.raises(BadRing, match="damaged"):
        Reader(ring).recv(0)


def test_damaged_cursors_are_refused(make_ring):
    ring = make_ring()
    for end, cursor in (layout.WRITER, 1 << 40), (0, 1 << 30):
        layout.poke(ring.fds[0], layout.cursor_offset(end), "Q", cursor)
    with pytest.raises(BadRing, match="damaged"):
        Writer(ring).send(b"", 0)
    with pytest.raises(BadRing, match="damaged"):
        Reader(ring).recv(0)
