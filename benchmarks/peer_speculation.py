"""Tokens/s on SmolLM2 where n-grams help: stepring's speculation against llama.cpp's and vLLM's.

Each has its default dtype, and the peers have drafts of a length that suits them on these prompts.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack

from benchmarks import machine, peers, texts
from benchmarks.figures import Figure, ratio, rounds
from benchmarks.held import Engine, Prompts
from benchmarks.race import PAUSE
from tests.checkpoints import smollm2

ROUNDS, TARGET = 3, 1.3
LOADS = {"editing code": texts.EDITS, "quoting a document": texts.QUOTES}
WARM_UP_TOKENS = 32  # enough for drafts, since vLLM compiles its lookup on first use
# The tokens that must match, and the most that are drafted. The first is its default.
LLAMA_CPP_LOOKUPS = ((12, 48), (3, 15))
VLLM_LOOKUP = {"prompt_lookup_min": 2, "prompt_lookup_max": 5, "num_speculative_tokens": 31}


def against_llama_cpp() -> Iterator[Figure]:
    return _race(
        {
            f"llama.cpp ngram-simple {matched}/{most}": peers.llama_cpp("BF16", matched, most)
            for matched, most in LLAMA_CPP_LOOKUPS
        }
    )


def against_vllm() -> Iterator[Figure]:
    name = machine.vllm_name(machine.NEWEST_VLLM_PYTHON)
    lookup = VLLM_LOOKUP | {"method": "ngram"}
    return _race({f"{name} ngram": peers.newest_vllm(max_model_len=512, speculative_config=lookup)})


def _race(contenders: dict[str, AbstractContextManager[Engine]]) -> Iterator[Figure]:
    ours = {peers.OURS: peers.stepring(machine.ROOT, speculate="ngram")}
    with ExitStack() as stack:
        engines = {name: stack.enter_context(each) for name, each in (contenders | ours).items()}
        for load, requests in LOADS.items():
            rates = _take_turns(engines, texts.encode(smollm2(), requests))
            for name in contenders:
                over, under = ((each, rates[each]) for each in (peers.OURS, name))
                measure = f"{peers.OURS} ngram / {name}, {load}"
                yield ratio(measure, over, under, "tokens/s", at_least=TARGET)


def _take_turns(engines: dict[str, Engine], prompts: Prompts) -> dict[str, list[float]]:
    """On one prompt at a time. Prefill counts in the time."""
    names = list(engines)
    for engine in engines.values():
        engine(prompts[:1], WARM_UP_TOKENS)
    rates: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds(ROUNDS)):
        seconds = dict.fromkeys(names, 0.0)
        for prompt in prompts:
            names.append(names.pop(0))
            for name in names:
                time.sleep(PAUSE)
                taken, [output] = engines[name]([prompt], texts.TOKENS_OUT)
                if len(output) != texts.TOKENS_OUT:
                    raise RuntimeError(f"{name} made {len(output)} tokens of {texts.TOKENS_OUT}")
                texts.require_no_loop(output)
                seconds[name] += taken
        for name, taken in seconds.items():
            rates[name].append(texts.TOKENS_OUT * len(prompts) / taken)
    return rates
