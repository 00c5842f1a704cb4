"""Tells a request that kills the workers from its neighbours.

Each fault is a strike against all that were running, and a request with two strikes is a suspect:
it runs alone until it gets further, or strikes out.
"""

import grpc

from stepring.errors import StepringError
from stepring.scheduler.request import Request

SUSPECT_STRIKES = 2
# Two, since a recompute gives one token without a decode step.
TOKENS_TO_CLEAR = 2


class Suspects:
    def __init__(self, max_strikes: int) -> None:
        self.ids: set[int] = set()
        self._max_strikes = max_strikes

    def strike(self, request: Request, fault: StepringError) -> StepringError | None:
        """Returns the request's error, if it has struck out."""
        request.strikes += 1
        request.length_at_strike = len(request.token_ids)
        if request.strikes >= self._max_strikes:
            message = f"the request was running at {request.strikes} faults in a row; the last: "
            return StepringError(grpc.StatusCode.ABORTED, f"{message}{fault}")
        if request.strikes >= SUSPECT_STRIKES:
            self.ids.add(request.id)
        return None

    def note_progress(self, request: Request) -> None:
        if len(request.token_ids) >= request.length_at_strike + TOKENS_TO_CLEAR:
            request.strikes = 0
            self.ids.discard(request.id)
