"""The async ends, under uvloop."""

import asyncio
import functools
import os
import select
import time

import pytest
import uvloop

from shm import AsyncReader, AsyncWriter, PeerGone, Reader, RingError, Writer
from tests.shm import layout


def on_uvloop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        # Far below the ends' own timeouts, after which they would look again without a wake-up.
        uvloop.run(asyncio.wait_for(test(*args, **kwargs), 10))

    return run


async def suspended(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    assert not task.done()
    return task


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@on_uvloop
async def test_messages_of_any_size_come_back_from_a_blocking_echo(make_ring):
    requests, replies = make_ring(), make_ring()
    messages = [os.urandom(size) for size in [0, 1, 248, 249, 1024, 100_000, 7] * 5]
    writer, reader = AsyncWriter(requests), AsyncReader(replies)

    def echo(inbox, outbox):
        for _ in messages:
            outbox.send(inbox.recv(60), 60)

    async def send_all():
        for message in messages:
            await writer.send(message, 60)

    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.to_thread(echo, Reader(requests), Writer(replies)))
        group.create_task(send_all())
        assert [await reader.recv(60) for _ in messages] == messages


def test_calls_that_can_finish_neither_suspend_nor_signal(make_ring):
    ring = make_ring()
    for call, result in [
        (AsyncWriter(ring).send(b"a", 1), None),
        (AsyncReader(ring).recv(1), b"a"),
    ]:
        with pytest.raises(StopIteration) as stop:
            call.send(None)
        assert stop.value.value == result
    assert select.select(ring.fds[1:], [], [], 0)[0] == []


@on_uvloop
async def test_a_cancelled_send_is_invisible(make_ring):
    ring = make_ring()
    writer, reader = AsyncWriter(ring), AsyncReader(ring)
    await cancel(await suspended(writer.send(bytes(5000), 60)))
    receiving = await suspended(reader.recv(60))
    await writer.send(b"next", 60)
    assert await receiving == b"next"


@on_uvloop
async def test_receives_cancelled_mid_message_lose_nothing(make_ring):
    ring = make_ring()
    message, reader = os.urandom(50_000), AsyncReader(ring)
    sending = await suspended(AsyncWriter(ring).send(message, 60))
    for _ in range(3):
        await cancel(await suspended(reader.recv(60)))
    assert await reader.recv(60) == message
    await sending


@on_uvloop
async def test_a_second_task_is_refused(make_ring):
    writer = AsyncWriter(make_ring())
    first = await suspended(writer.send(bytes(5000), 60))
    with pytest.raises(RingError, match="another task"):
        await writer.send(b"", 60)
    await cancel(first)


@on_uvloop
async def test_idle_ends_sleep_until_their_deadline(make_ring):
    ring = make_ring()
    reader = AsyncReader(ring)
    receiving = await suspended(reader.recv(60))
    Writer(ring).send(b"leaves the eventfd readable", 0)
    await receiving
    started, cpu = time.monotonic(), time.thread_time()
    calls = reader.recv(0.5), AsyncWriter(make_ring()).send(bytes(5000), 0.5)
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(error) for error in errors] == [TimeoutError, TimeoutError]
    assert time.monotonic() - started >= 0.5
    assert time.thread_time() - cpu < 0.05


@pytest.mark.parametrize("while_ringing", [False, True])
@on_uvloop
async def test_a_killed_writer_is_noticed(make_ring, spawn, while_ringing):
    ring = make_ring()
    child = spawn(ring, "Writer(ring); hang()")
    receiving = await suspended(AsyncReader(ring).recv(60))
    if while_ringing:  # it cleared the bell, and did not live to write the eventfd
        layout.poke(ring.fds[0], layout.bell_offset(0), "I", 0)
    child.kill()
    with pytest.raises(PeerGone, match=r"writer .* died"):
        await receiving


@on_uvloop
async def test_a_killed_reader_is_noticed_and_evicted(make_ring, spawn):
    ring = make_ring(readers=2)
    child = spawn(ring, "Reader(ring, 1); hang()")
    writer = AsyncWriter(ring)
    receiving = await suspended(AsyncReader(ring, 0).recv(60))
    sending = await suspended(writer.send(b"a" * 5000, 60))
    child.kill()
    with pytest.raises(PeerGone, match=r"reader 1 .* died"):
        await sending
    ring.evict(1)
    await writer.send(b"b" * 5000, 60)
    assert await receiving == b"b" * 5000


@on_uvloop
async def test_a_new_process_takes_a_dead_readers_place_at_the_next_message(make_ring, spawn):
    ring = make_ring()
    writer = AsyncWriter(ring)
    for life in range(3):
        ring.evict(0)
        await writer.send(b"missed" * 500, 60)
        writer.readmit(0)
        await writer.send(b"life %d" % life, 60)
        child = spawn(ring, "reader = Reader(ring, 0); print(reader.recv(9).decode()); os._exit(0)")
        assert child.communicate(timeout=9)[0] == f"life {life}\n"


@on_uvloop
async def test_closing_ends_a_wait_on_either_side(make_ring):
    ring = make_ring(readers=2)
    writer, first, second = AsyncWriter(ring), AsyncReader(ring, 0), AsyncReader(ring, 1)
    own, peers = await suspended(first.recv(60)), await suspended(second.recv(60))
    first.close()
    with pytest.raises(RingError, match="was closed"):
        await own
    writer.close()
    with pytest.raises(PeerGone, match="closed its end"):
        await peers


def test_an_end_moves_to_another_loop(make_ring):
    ring = make_ring()
    writer, reader = Writer(ring), AsyncReader(ring)

    async def exchange():
        receiving = await suspended(reader.recv(60))
        writer.send(b"hello", 0)
        return await asyncio.wait_for(receiving, 10)

    assert uvloop.run(exchange()) == asyncio.run(exchange()) == b"hello"


@on_uvloop
async def test_a_callback_gets_every_whole_message_and_then_the_writers_end(make_ring):
    ring, taken, long = make_ring(), [], os.urandom(100_000)
    writer = AsyncWriter(ring)
    passing = await suspended(AsyncReader(ring).pass_to(taken.append))
    assert writer.send_now(b"short")
    assert not writer.send_now(long)
    await writer.send(long, 60)
    writer.close()
    with pytest.raises(PeerGone):
        await passing
    assert taken == [b"short", long]


@on_uvloop
async def test_a_callbacks_error_reaches_its_task(make_ring):
    ring = make_ring()
    passing = await suspended(AsyncReader(ring).pass_to(int))
    Writer(ring).send(b"no number", 0)
    with pytest.raises(ValueError, match="no number"):
        await passing
