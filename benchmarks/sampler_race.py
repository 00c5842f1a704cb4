"""The program that times both samplers for benchmarks.sampler. Its argument is the rounds."""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor
from vllm.v1.sample.logits_processor import LogitsProcessors
from vllm.v1.sample.metadata import SamplingMetadata
from vllm.v1.sample.sampler import Sampler as VllmSampler

from stepring.v1.executor_pb2 import Sampling
from workers.sampling import Sampler
from workers.sequence import Sequence

VOCAB, BATCHES = 151_936, (1, 256)
CONTEXT = 1024  # half prompt, half output
ROUND_SECONDS = 0.15
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.5}
CASES: dict[str, dict[str, float]] = {
    "greedy": {},
    "temperature": {"temperature": 0.7},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-k": {"temperature": 0.7, "top_k": 20},
    "penalties": {"temperature": 0.7, **PENALTIES},
}

# Draws a token for each row, and appends it to the row's output.
Step = Callable[[Tensor], None]


def ours(options: dict[str, float], history: Tensor) -> Step:
    rows, context = history.shape
    sampler = Sampler(torch.device("cpu"), VOCAB, rows)
    if (line := sampler.warm_up(torch.float32)).startswith("warning"):
        raise RuntimeError(line)
    sequences = [
        Sequence(row, tokens, context // 2, 0, [], Sampling(seed=row, **options), 1 << 20)
        for row, tokens in enumerate(history.tolist())
    ]

    def step(logits: Tensor) -> None:
        tokens = sampler.draw(logits, sequences).tokens.tolist()
        for sequence, token in zip(sequences, tokens, strict=True):
            sequence.token_ids.append(token)

    return step


def vllm(options: dict[str, float], history: Tensor) -> Step:
    """Without seeds, which would take it off its compiled path.

    As in its runner, the metadata lasts while the batch does, and has the outputs as growing lists.
    The sampler makes a tensor of those in each step.
    """
    prompts, outputs = history.chunk(2, dim=1)
    is_penalized = PENALTIES.keys() <= options.keys()

    def column(name: str, dtype: torch.dtype = torch.float32) -> Tensor | None:
        return torch.full((len(history),), options[name], dtype=dtype) if name in options else None

    metadata = SamplingMetadata(
        temperature=column("temperature"),
        all_greedy=not options,
        all_random=bool(options),
        top_p=column("top_p"),
        top_k=column("top_k", torch.int32),
        generators={},
        max_num_logprobs=None,
        no_penalties=not is_penalized,
        prompt_token_ids=prompts.contiguous() if is_penalized else None,
        frequency_penalties=column("frequency_penalty"),
        presence_penalties=column("presence_penalty"),
        repetition_penalties=column("repetition_penalty"),
        output_token_ids=outputs.tolist(),
        allowed_token_ids_mask=None,
        bad_words_token_ids={},
        logitsprocs=LogitsProcessors(),
    )
    sampler = VllmSampler()

    def step(logits: Tensor) -> None:
        tokens = sampler(logits, metadata).sampled_token_ids.tolist()
        for output, token in zip(metadata.output_token_ids, tokens, strict=True):
            output += token

    return step


def milliseconds(step: Step, logits: Tensor) -> float:
    """The median step of a round. Each gets a fresh copy, since vLLM writes to its logits."""
    times, copy = [], torch.empty_like(logits)
    while sum(times) < ROUND_SECONDS and len(times) < 50:
        copy.copy_(logits)
        started = time.perf_counter()
        step(copy)
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e3


def race(options: dict[str, float], rows: int, rounds: int) -> dict[str, list[float]]:
    logits, history = 3 * torch.randn(rows, VOCAB), torch.randint(VOCAB, (rows, 10 * CONTEXT))
    short = history[:, :CONTEXT]
    steps = {"vLLM": vllm(options, short), "stepring": ours(options, short)}
    if PENALTIES.keys() <= options.keys():
        steps["long"] = ours(options, history)
    for step in steps.values():
        step(logits.clone())
    times: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(rounds):
        for name in reversed(steps) if turn % 2 else steps:
            times[name].append(milliseconds(steps[name], logits))
    return times


@torch.inference_mode()
def main(rounds: str) -> None:
    torch.manual_seed(0)
    found = [(case, n, race(CASES[case], n, int(rounds))) for n in BATCHES for case in CASES]
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
