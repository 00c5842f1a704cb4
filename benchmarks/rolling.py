"""200 streams through a rolling restart of two daemons and then two gateways.

Each client streams one request over and over, and retries nothing but a refused connection. Daemons
drain for 0.2 s, so their streams have to move. With --baseline, they start as that release.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import machine
from benchmarks.figures import Figure, amount, rounds
from tests.rolling.deployment import Deployment
from tests.rolling.streams import requests, streaming
from tests.stepring.gateway.support import Model

STREAMS, TOKENS = 200, 100
ROUNDS = 2


def figures() -> Iterator[Figure]:
    asked, outcomes, baseline = requests(STREAMS, TOKENS), [], machine.baseline()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        # A daemon of 0.1.0 takes one gateway, so the second comes after the first round's daemons.
        deployment = Deployment(stack, Model(Path(folder)).folder, [baseline] * 2)
        with streaming(deployment.addresses, asked) as undisturbed:
            pass
        if undisturbed.failures:
            raise RuntimeError(f"a stream failed with no restart: {undisturbed.failures[0]}")
        for _ in range(rounds(ROUNDS)):
            with streaming(deployment.addresses, asked) as outcome:
                for index in 0, 1:
                    deployment.restart_daemon(index)
                if len(deployment.gateways) < 2:
                    deployment.add_gateway()
                for index in 0, 1:
                    deployment.replace_gateway(index)
            outcomes.append(outcome)
            print(*outcome.failures[:3], sep="\n")
    # Sums, since a median would hide a round that went wrong.
    label = f"{STREAMS} streams at once through {len(outcomes)} rolling restarts"
    for what, count, most in (
        ("finished", sum(len(texts) for each in outcomes for texts in each.texts), None),
        ("failed", sum(len(each.failures) for each in outcomes), 0),
        ("changed", sum(each.changed(undisturbed) for each in outcomes), 0),
    ):
        yield amount(f"{label}: {what}", [count], "streams", at_most=most)
