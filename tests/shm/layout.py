"""The bytes of a ring, for tests that damage them or watch an end go to sleep."""

import os
import struct
import time

MAGIC, VERSION, CAPACITY, READERS = 0, 8, 12, 16
WRITER = -1


def cursor_offset(reader):
    return 128 + 256 * (reader + 1)


def bell_offset(reader):
    return cursor_offset(reader) + 132


def data_offset(readers):
    return cursor_offset(readers)


def poke(fd, offset, layout, *values):
    os.pwrite(fd, struct.pack(layout, *values), offset)


def wait_until_asleep(ring, reader):
    deadline = time.monotonic() + 10
    while not any(os.pread(ring.fds[0], 4, bell_offset(reader))):
        assert time.monotonic() < deadline, "the end never went to sleep"
        time.sleep(0.001)
