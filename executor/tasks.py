"""An owner for tasks that run until their owner is done."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager

Spawn = Callable[[Coroutine[object, object, None]], asyncio.Task[None]]


@asynccontextmanager
async def background_tasks() -> AsyncIterator[Spawn]:
    """A TaskGroup that cancels its tasks on leaving, and raises its first error unwrapped."""
    tasks: set[asyncio.Task[None]] = set()

    def spawn(job: Coroutine[object, object, None]) -> asyncio.Task[None]:
        task = group.create_task(job)
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        return task

    try:
        async with asyncio.TaskGroup() as group:
            yield spawn
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
