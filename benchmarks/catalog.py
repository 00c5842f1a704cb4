"""The benchmarks by name. Each is imported only to run, since some load torch."""

import contextlib
import pkgutil
import signal
import sys
import traceback

from benchmarks.figures import Figure

BENCHMARKS = {
    "ring": "benchmarks.ring:figures",
    "wait": "benchmarks.overhead:wait_between_steps",
    "idle": "benchmarks.idle:figures",
    "sampler": "benchmarks.sampler:figures",
    "empty": "benchmarks.empty_step:figures",
    "context": "benchmarks.context:figures",
    "throughput": "benchmarks.throughput:figures",
    "tokens": "benchmarks.peers:against_vllm",
    "llama": "benchmarks.peers:against_llama_cpp",
    "startup": "benchmarks.startup:figures",
    "scaling": "benchmarks.scaling:figures",
    "transformers": "benchmarks.throughput:against_transformers",
    "overhead": "benchmarks.overhead:idle_and_death",
    "workers": "benchmarks.overhead:cost_by_workers",
    "vllm": "benchmarks.vllm_executor:figures",
    "weights": "benchmarks.weights:figures",
    "transfer": "benchmarks.transfer:figures",
    "burst": "benchmarks.burst:figures",
    "gateway": "benchmarks.gateway:figures",
    "streaming": "benchmarks.gateway:streaming",
    "recovery": "benchmarks.recovery:figures",
    "identity": "benchmarks.identity:figures",
    "layerwise": "benchmarks.layerwise:figures",
    "soak": "benchmarks.overhead:soak",
}


def unwind_on_sigterm() -> None:
    """As on Ctrl-C. A peer has a session of its own, and would otherwise be left running."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def collect(function: str) -> tuple[list[Figure], str | None]:
    """The figures that it gave before it ended, and why it failed, if it did."""
    figures: list[Figure] = []
    try:
        with contextlib.redirect_stdout(sys.stderr):
            figures.extend(pkgutil.resolve_name(function)())
    except Exception as error:
        traceback.print_exc()
        return figures, f"{type(error).__name__}: {error}"
    return figures, None
