import asyncio

from executor.event_log import EventLog


async def read_all(log, seen=0):
    return [item async for item in log.follow(seen)]


def test_each_reader_gets_every_event_from_its_own_start():
    async def run():
        log = EventLog(kept=8)
        log.append("a", "b")
        readers = asyncio.gather(read_all(log), read_all(log, seen=1))
        for item in "cd":
            await asyncio.sleep(0)
            log.append(item)
        await asyncio.sleep(0)
        log.close()
        return await readers

    assert asyncio.run(run()) == [list("abcd"), list("bcd")]


def test_a_reader_that_falls_behind_goes_on_with_the_oldest_that_is_kept():
    async def run():
        log = EventLog(kept=2)
        log.append(0)
        reader = log.follow()
        first = await anext(reader)
        log.append(1, 2, 3)
        return [first, await anext(reader), await anext(reader)]

    assert asyncio.run(run()) == [0, 2, 3]
