"""One layout's run: undisturbed first, and then fault after fault, each followed by every check."""

import time
from dataclasses import dataclass

from tests.chaos.errors import Broken
from tests.chaos.leaks import Holdings, strays
from tests.chaos.workload import has_near_tie, make_requests

REQUESTS = 30
CONCURRENCY = 10


@dataclass(frozen=True)
class Outcome:
    seconds: float  # from the fault's start until every DP group had run a step again
    ended_an_epoch: bool


class Trial:
    def __init__(self, instance, reference, random):
        self._instance, load = instance, instance.load
        requests = make_requests(random, REQUESTS)
        instance.wait_ready()
        for request in requests:
            load.submit(request)
        instance.finish_requests()
        load.requests = [each for each in requests if not has_near_tie(each, reference)]
        self.near_ties = REQUESTS - len(load.requests)
        load.finished = load.tokens = 0
        self._holdings = Holdings(instance)

    def suffer(self, kind, random):
        instance = self._instance
        instance.load.concurrency = CONCURRENCY
        instance.wait_stepping()
        instance.run_for(random.uniform(0, 0.15))
        epochs, started = instance.wait_until(instance.epochs, "status"), time.monotonic()

        instance.note(f"--- {kind.name}")
        kind.strike(instance, random)
        instance.load.concurrency += 2  # some arrive while it is down
        if not kind.may_pass:
            instance.wait_until(lambda: instance.epochs() not in ([], epochs), "a new epoch")
        instance.wait_stepping()
        seconds = time.monotonic() - started
        instance.master_may_exit = False

        instance.finish_requests()
        instance.wait_ready()
        self._holdings.check()
        return Outcome(seconds, instance.epochs() != epochs)

    def end(self):
        self._instance.stop()
        if left := strays(expected=[]):
            raise Broken(f"a leak: {left} outlived a clean stop")
