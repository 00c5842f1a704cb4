"""With no time in a slice, each round of the event loop takes one piece of work."""

import asyncio
import json
import socket

import pytest

from stepring.gateway import http, pacing, server
from stepring.gateway.pacing import Pacer


@pytest.fixture(autouse=True)
def one_piece_a_round(monkeypatch):
    monkeypatch.setattr(pacing, "SLICE_SECONDS", 0)


class Rounds:
    def __init__(self):
        self.count = 0
        self._tick()

    def _tick(self):
        self.count += 1
        asyncio.get_running_loop().call_soon(self._tick)


def test_tasks_take_turns_in_order_and_one_that_is_cancelled_holds_up_none():
    async def run():
        pacer, rounds, done = Pacer(), Rounds(), []

        async def work(name):
            for _ in range(3):
                await pacer.turn()
                done.append((name, rounds.count))

        tasks = [asyncio.create_task(work(name)) for name in range(200)]
        await asyncio.sleep(0)
        for task in tasks[1:100]:
            task.cancel()
        await asyncio.wait(tasks, timeout=60)
        return done

    names, rounds = zip(*asyncio.run(run()), strict=True)
    assert list(names) == [0, 0, *range(100, 200), 0, *range(100, 200), *range(100, 200)]
    assert len(set(rounds)) == len(rounds)


@pytest.mark.parametrize("count", [1, 100_000])
def test_an_answer_is_written_no_sooner_than_it_is_sent(count):
    async def run():
        rounds, sent, written = Rounds(), [], []

        def fragments():
            yield "[0"
            for number in range(1, count):
                written.append(number)
                yield f",{number}"
            yield "]"

        async def send(message):
            sent.append((message, rounds.count, len(written)))
            written.clear()

        await http.send_json(send, fragments(), Pacer())
        return zip(*sent, strict=True)

    (start, *pieces), rounds, written = asyncio.run(run())
    assert json.loads(b"".join(each["body"] for each in pieces)) == list(range(count))
    assert [each["more_body"] for each in pieces] == [True] * (len(pieces) - 1) + [False]
    assert len(set(rounds)) == len(pieces)
    assert max(written) < http.PIECE_CHARACTERS / 2
    assert dict(start["headers"]).get(b"content-length") == (b"3" if count == 1 else None)


def test_a_read_is_parsed_in_pieces_and_reading_goes_on_only_when_both_sides_want_it():
    async def run():
        rounds, parsed, data = Rounds(), [], bytes(range(256)) * 1000
        near, far = socket.socketpair()
        transport, _ = await asyncio.get_running_loop().create_connection(
            asyncio.Protocol, sock=near
        )
        reader = server.PacedReader(transport, lambda piece: parsed.append((piece, rounds.count)))
        for is_paused in False, True:
            parsed.clear()
            reader.take(data, Pacer())
            reader.pause_reading()
            if not is_paused:
                reader.resume_reading()
            while sum(len(piece) for piece, _ in parsed) < len(data):
                assert not transport.is_reading()
                await asyncio.sleep(0)
            assert transport.is_reading() != is_paused
            pieces, when = zip(*parsed, strict=True)
            assert b"".join(pieces) == data
            assert len(set(when)) == len(pieces) >= len(data) / server.PARSED_AT_ONCE
        transport.close()
        far.close()

    asyncio.run(run())
