"""The scheduler's process: requests come on stdin, and tokens go to stdout, as JSON lines."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack

import grpc
from google.protobuf.json_format import ParseDict

from stepring import AsyncClient, Sampling, Scheduler, StepringError

# The daemon is not up yet, or has not yet noticed that this process's predecessor is gone.
WORTH_WAITING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.ALREADY_EXISTS)


def say(**message):
    sys.stdout.write(json.dumps(message) + "\n")
    sys.stdout.flush()


async def complete(scheduler, prefill, number, prompt, sampling, generated):
    sampling = ParseDict(sampling, Sampling())
    outputs = scheduler.generate(
        prompt, sampling, ignore_eos=True, generated=generated, prefill=prefill
    )
    try:
        async for output in outputs:
            say(
                number=number,
                tokens=output.token_ids,
                finished=bool(output.finish_reason),
                prompt_logprobs=[each.logprob for each in output.prompt_logprobs],
            )
    except StepringError as error:
        say(error=f"{error.code.name}: {error}")


def blocks_in_use(*schedulers):
    caches = [driver.planner.kv_cache for each in schedulers if each for driver in each._drivers]
    return sum(pool.size - pool.num_free for each in caches for pool in (each.device, each.host))


async def serve(scheduler, prefill=None):
    lines = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async with asyncio.TaskGroup() as requests:
        async for line in lines:
            if request := json.loads(line):
                requests.create_task(complete(scheduler, prefill, **request))
            else:
                say(blocks_in_use=blocks_in_use(scheduler, prefill))


async def enter(stack, address, options):
    client = await stack.enter_async_context(AsyncClient(address))
    while True:
        try:
            return await stack.enter_async_context(Scheduler(client, **json.loads(options)))
        except StepringError as error:
            if error.code not in WORTH_WAITING:
                raise
        await asyncio.sleep(0.05)


async def main(options, *addresses):
    """A second address is a prefill instance's."""
    async with AsyncExitStack() as stack:
        await serve(*[await enter(stack, address, options) for address in addresses])


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
