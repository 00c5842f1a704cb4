"""From SIGKILL to the next token on SmolLM2: stepring recovers, and vLLM is started again."""

from collections.abc import Iterator

from benchmarks.figures import Figure, amount, ratio, rounds
from benchmarks.kept import stalls
from benchmarks.startup import PROMPT, start_vllm
from tests.checkpoints import smollm2
from tests.daemon import run_daemon


def figures() -> Iterator[Figure]:
    """At a context of 128 tokens, in float32. Nobody has to notice vLLM's death."""
    folder = smollm2()
    with run_daemon(folder, device="cpu") as daemon:
        _, ours = stalls(daemon, len(PROMPT))
    yield amount("SIGKILL until the next token", ours, "s", at_most=2)
    # The first start fills vLLM's caches, as an earlier start would have.
    _, *restarts = (start_vllm(folder) for _ in range(1 + rounds(2)))
    yield ratio("restarting vLLM / that", ("vLLM", restarts), ("stepring", ours), "s", at_least=20)
