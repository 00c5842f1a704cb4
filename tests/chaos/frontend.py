"""The scheduler's process: requests come on stdin, and tokens go to stdout, as JSON lines."""

import asyncio
import json
import sys

import grpc

from stepring import AsyncClient, Sampling, Scheduler, StepringError

# The daemon is not up yet, or has not yet noticed that this process's predecessor is gone.
WORTH_WAITING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ALREADY_EXISTS)


def say(**message):
    sys.stdout.write(json.dumps(message) + "\n")
    sys.stdout.flush()


async def complete(scheduler, number, prompt, sampling):
    try:
        async for output in scheduler.generate(prompt, Sampling(**sampling), ignore_eos=True):
            say(number=number, tokens=output.token_ids, finished=bool(output.finish_reason))
    except StepringError as error:
        say(number=number, error=f"{error.code.name}: {error}")


def blocks_in_use(scheduler):
    planners = [driver.planner for driver in scheduler._drivers]
    return sum(pool.size - pool.free for p in planners for pool in (p.blocks, p.host_blocks))


async def serve(scheduler):
    lines = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async with asyncio.TaskGroup() as requests:
        async for line in lines:
            if request := json.loads(line):
                requests.create_task(complete(scheduler, **request))
            else:
                say(blocks_in_use=blocks_in_use(scheduler))


async def main(address, options):
    async with AsyncClient(address) as client:
        while True:
            try:
                async with Scheduler(client, **json.loads(options)) as scheduler:
                    return await serve(scheduler)
            except StepringError as error:
                if error.code not in WORTH_WAITING:
                    raise
            await asyncio.sleep(0.05)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
