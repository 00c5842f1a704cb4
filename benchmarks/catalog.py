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
    "grammars": "benchmarks.grammars:speed",
    "unconstrained": "benchmarks.grammars:unused",
    "schemas": "benchmarks.grammars:validity",
    "empty": "benchmarks.empty_step:figures",
    "context": "benchmarks.context:figures",
    "throughput": "benchmarks.throughput:figures",
    "tokens": "benchmarks.peers:against_vllm",
    "bfloat16": "benchmarks.peers:in_bfloat16",
    "llama": "benchmarks.peers:against_llama_cpp",
    "speculation": "benchmarks.speculation:figures",
    "llama-ngram": "benchmarks.peer_speculation:against_llama_cpp",
    "vllm-ngram": "benchmarks.peer_speculation:against_vllm",
    "startup": "benchmarks.startup:figures",
    "scaling": "benchmarks.scaling:figures",
    "transformers": "benchmarks.throughput:against_transformers",
    "overhead": "benchmarks.overhead:idle_and_death",
    "workers": "benchmarks.overhead:cost_by_workers",
    "vllm": "benchmarks.vllm_executor:figures",
    "pp": "benchmarks.pipeline:against_vllm",
    "pp-idle": "benchmarks.pipeline:idle_stages",
    "hybrid": "benchmarks.hybrid:figures",
    "quantized": "benchmarks.quantized:figures",
    "images": "benchmarks.images:figures",
    "weights": "benchmarks.weights:figures",
    "transfer": "benchmarks.transfer:figures",
    "burst": "benchmarks.burst:figures",
    "gateway": "benchmarks.gateway:figures",
    "streaming": "benchmarks.gateway:streaming",
    "gateway-cpu": "benchmarks.gateway_cpu:figures",
    "rolling": "benchmarks.rolling:figures",
    "recovery": "benchmarks.recovery:figures",
    "kept-torch": "benchmarks.kept:on_torch",
    "kept-vllm": "benchmarks.kept:on_vllm",
    "update": "benchmarks.weights_update:figures",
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
