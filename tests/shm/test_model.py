"""The ring against a plain queue per reader."""

import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from shm import PeerGone, Reader, Ring, Writer

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)


class RingAgainstQueues(RuleBasedStateMachine):
    """Nobody waits, so a send that does not fit leaves fragments that no reader may show."""

    ring = None

    @initialize(capacity=st.sampled_from([64, 256, 1024]), readers=st.integers(1, 3))
    def create(self, capacity, readers):
        self.ring = Ring.create("model", capacity, readers)
        self.capacity = capacity
        self.writer = Writer(self.ring)
        self.readers = [Reader(self.ring, index) for index in range(readers)]
        self.queues = {index: deque() for index in range(readers)}
        self.behind = set()
        self.closed = set()
        self.random = random.Random(0)

    def open_readers(self):
        return sorted(self.queues.keys() - self.closed)

    @rule(sixteenths=st.integers(0, 20), extra=st.integers(0, 9))
    def send(self, sixteenths, extra):
        message = self.random.randbytes(self.capacity * sixteenths // 16 + extra)
        must_fit = not self.behind and len(message) <= self.capacity // 2
        self.behind = set(self.queues)
        try:
            self.writer.send(message, 0)
        except (TimeoutError, PeerGone) as error:
            refusal = error
        else:
            assert len(message) < self.capacity or not self.queues
            for queue in self.queues.values():
                queue.append(message)
            return
        assert not must_fit
        assert isinstance(refusal, TimeoutError) or refusal.reader in self.closed

    @precondition(open_readers)
    @rule(data=st.data())
    def receive(self, data):
        self.receive_one(data.draw(st.sampled_from(self.open_readers())))

    def receive_one(self, index):
        if self.queues[index]:
            assert self.readers[index].recv(0) == self.queues[index].popleft()
            return True
        with pytest.raises(TimeoutError):
            self.readers[index].recv(0)
        self.behind.discard(index)
        return False

    @rule()
    def drain(self):
        for index in self.open_readers():
            while self.receive_one(index):
                pass

    @precondition(lambda self: len(self.open_readers()) > 1)
    @rule(data=st.data())
    def close_reader(self, data):
        index = data.draw(st.sampled_from(self.open_readers()))
        self.readers[index].close()
        self.closed.add(index)

    @precondition(lambda self: self.closed)
    @rule()
    def evict(self):
        index = self.closed.pop()
        self.ring.evict(index)
        del self.queues[index]
        self.behind.discard(index)

    def teardown(self):
        if self.ring:
            with self.ring:
                self.drain()


TestRingAgainstQueues = RingAgainstQueues.TestCase
TestRingAgainstQueues.settings = settings(SEEDED, stateful_step_count=40)


@SEEDED
@given(
    capacity=st.sampled_from([64, 512, 4096]),
    sizes=st.lists(st.integers(0, 100) | st.integers(0, 10_000), max_size=12),
    readers=st.integers(1, 3),
    spin=st.sampled_from([0, 5e-6]),
)
def test_concurrent_readers_each_get_every_message(capacity, sizes, readers, spin):
    messages = [random.Random(seed).randbytes(size) for seed, size in enumerate(sizes)]

    def read_all(index):
        reader = Reader(ring, index, spin=spin)
        received = [reader.recv(10) for _ in messages]
        with pytest.raises(PeerGone):
            reader.recv(10)
        return received

    with ThreadPoolExecutor(readers) as pool, Ring.create("model", capacity, readers) as ring:
        writer = Writer(ring, spin=spin)
        results = pool.map(read_all, range(readers))
        for message in messages:
            writer.send(message, 10)
        writer.close()
        assert list(results) == [messages] * readers
