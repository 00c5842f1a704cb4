"""One layout's run: undisturbed first, and then fault after fault, each followed by every check."""

import time
from dataclasses import dataclass

from tests.chaos.errors import Broken
from tests.chaos.leaks import Holdings
from tests.chaos.updates import update
from tests.chaos.workload import (
    WEIGHTS,
    has_near_tie,
    make_growing_requests,
    make_requests,
    reference_for,
)

REQUESTS = 20
CONCURRENCY = 8


@dataclass(frozen=True)
class Outcome:
    seconds: float  # from the fault's start until every DP group had run a step again
    ended_an_epoch: bool
    kept_kv: bool


class Trial:
    def __init__(self, instance, random):
        self._instance, load = instance, instance.load
        block_size = instance.layout.settings["block_size"]
        load.requests = make_requests(random, REQUESTS, block_size, instance.layout.has_plugin)
        load.growing_requests = make_growing_requests(random, block_size)
        self._run_undisturbed()
        for _ in WEIGHTS[1:]:
            update(instance)
            self._run_undisturbed()
        (drafted, accepted) = self._total("drafted_tokens"), self._total("accepted_tokens")
        instance.note(summary := f"{accepted} of {drafted} draft tokens were accepted")
        if not 0 < accepted < drafted:
            raise Broken(f"{summary}, which tests too little")
        self.near_ties = REQUESTS - len(load.requests)
        load.finished = load.tokens = 0
        self._holdings = Holdings(instance)

    def suffer(self, kind, random):
        instance, load = self._instance, self._instance.load
        epochs, reclaimed = (
            instance.wait_until(instance.epochs, "status"),
            self._total("reclaimed_tokens"),
        )
        load.concurrency, load.trickles = CONCURRENCY, False
        instance.run_for_tokens(random.randint(1, 6 * CONCURRENCY))
        started = time.monotonic()

        instance.note(f"--- {kind.name}")
        load.trickles = True
        kind.strike(instance, random)
        load.concurrency += 2  # some arrive while it is down
        if not kind.may_pass:
            instance.wait_until(lambda: instance.epochs() not in ([], epochs), "a new epoch")
        instance.wait_stepping()
        seconds = time.monotonic() - started
        instance.master_may_exit = False

        instance.finish_requests()
        instance.wait_ready()
        self._holdings.check()
        return Outcome(
            seconds, instance.epochs() != epochs, self._total("reclaimed_tokens") > reclaimed
        )

    def end(self):
        self._instance.stop()
        if left := self._instance.processes():
            raise Broken(f"a leak: {left} outlived a clean stop")

    def _run_undisturbed(self):
        instance, load = self._instance, self._instance.load
        for request in load.requests + load.growing_requests:
            load.submit(request)
        instance.finish_requests()
        reference = reference_for(instance.models / instance.weights)
        for requests in load.requests, load.growing_requests:
            requests[:] = [
                each
                for each in requests
                if not has_near_tie(each, each.expected[instance.weights], reference)
            ]

    def _total(self, counter):
        statuses = self._instance.statuses()
        return sum(getattr(group, counter) for status in statuses for group in status.groups)
