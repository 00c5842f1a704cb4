"""Where a prompt leaves a reasoning model, on which the workers and the gateway must agree."""

from collections.abc import Iterable, Sequence


def last_mark(
    prompt: Sequence[int], start_id: int, stop_id: int, eos_ids: Iterable[int]
) -> int | None:
    """An earlier turn may have been cut off while thinking, or only mention the start token."""
    marks = {start_id, stop_id, *eos_ids}
    return next(filter(marks.__contains__, reversed(prompt)), None)
