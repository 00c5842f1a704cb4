"""Turns a system's rounds into figures, beside those of `vllm serve`."""

from collections.abc import Iterator

from benchmarks.device.loads import Load, Round
from benchmarks.figures import Figure, amount, ratio

PEER = "vllm"
# It does all that the peer does, HTTP and text for every token, with the same kernels.
LIKE_FOR_LIKE = "gateway"
MEASURES = (("tokens/s", "tokens/s", {"at_least": 1.05}), ("first token", "ms", {"at_most": 1}))

Rounds = dict[Load, list[Round]]


def compare(system: str, ours: Rounds, peers: Rounds, has_targets: bool) -> Iterator[Figure]:
    """A load that the peer did not finish has amounts in place of ratios."""
    for field, (name, unit, target) in enumerate(MEASURES):
        for load, rounds in ours.items():
            measure, runs = f"{name}: {load.name}", [each[field] for each in rounds]
            if system == PEER or load not in peers:
                yield amount(measure, runs, unit)
            else:
                under = PEER, [each[field] for each in peers[load]]
                bound = target if has_targets else {}
                yield ratio(measure, (system, runs), under, unit, **bound)
