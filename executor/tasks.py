"""An owner for tasks that run until their owner is done."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Protocol, TypeVar

Result = TypeVar("Result")


class Spawn(Protocol):
    def __call__(self, job: Coroutine[object, object, Result]) -> asyncio.Task[Result]: ...


@asynccontextmanager
async def background_tasks() -> AsyncIterator[Spawn]:
    """A TaskGroup that cancels its tasks on leaving, and raises its first error unwrapped."""
    tasks: set[asyncio.Task[object]] = set()

    def spawn(job: Coroutine[object, object, Result]) -> asyncio.Task[Result]:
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
