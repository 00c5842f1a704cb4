"""An owner for tasks that run until their owner is done."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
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


async def all_of(jobs: Iterable[Coroutine[object, object, Result]]) -> list[Result]:
    """Runs them at once. The first error cancels the rest, and is raised."""
    async with background_tasks() as spawn:
        await asyncio.wait(tasks := list(map(spawn, jobs)))
    return [task.result() for task in tasks]
