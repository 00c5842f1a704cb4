"""What overlap gains a layerwise pair, when the network adds a round trip as long as one step.

Two pairs differ only in --overlapping-steps. Each is measured with as many requests as one step
takes, where overlap has to split them, and with twice as many, where it has two full batches.
"""

import random
import statistics
from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.figures import Figure, ratio, rounds
from benchmarks.race import through_daemon, tokens_per_second
from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import smollm2
from tests.daemon import prefill
from tests.executor.layerwise.pair import Pair, run_pair

BATCH, TOKENS_IN, TOKENS_OUT, ROUNDS = 16, 8, 48, 3
SETTINGS = {"device": "cpu", "dtype": "float32", "kv_blocks": 256, "max_step_sequences": BATCH}
# The sides share this machine, and threads that spin for work would take each other's cores.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def figures() -> Iterator[Figure]:
    choose = random.Random(0)
    rates: dict[str, list[float]] = {}
    with ExitStack() as stack:
        pairs = {
            name: stack.enter_context(
                run_pair(
                    smollm2(),
                    edge={"overlapping_steps": steps},
                    tapped=True,
                    env=ONE_THREAD,
                    **SETTINGS,
                )
            )
            for name, steps in (("serial", 1), ("overlap", 2))
        }
        step = _step_seconds(pairs["serial"])
        for requests in (BATCH, 2 * BATCH) * rounds(ROUNDS):
            prompts = [choose.choices(range(500), k=TOKENS_IN) for _ in range(requests)]
            for name, pair in pairs.items():
                pair.tap.delay = step
                rate = tokens_per_second(through_daemon(pair.edge.address), prompts, TOKENS_OUT)
                rates.setdefault(f"{name}_{requests}", []).append(rate)
    # One step's requests have to be split in two, which shows what overlap costs. It has no target.
    for requests, least in (2 * BATCH, 1.3), (BATCH, None):
        measure = f"layerwise, overlap / none, {requests} requests, {step * 1000:.0f} ms added"
        over, under = ((name, rates[f"{name}_{requests}"]) for name in ("overlap", "serial"))
        yield ratio(measure, over, under, "tokens/s", at_least=least)


def _step_seconds(pair: Pair) -> float:
    """Of a full batch's decode step through both sides, with no delay added."""
    sequences = [
        pb.NewSequence(id=id_, token_ids=range(TOKENS_IN), block_ids=range(4 * id_, 4 * id_ + 4))
        for id_ in range(BATCH)
    ]
    with pair.edge.client.open() as stream:
        stream.run(prefill(*sequences))
        decode = pb.Step(sequence_ids=range(BATCH))
        return statistics.median(stream.run(decode).run_ns for _ in range(TOKENS_OUT)) / 1e9
