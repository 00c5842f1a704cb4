"""The program that holds vLLM's engine. Its arguments are the model and LLM's options, as JSON."""

import json
import sys
import time

from vllm import LLM, SamplingParams, envs

from benchmarks.held import Prompts, serve

# Its queues spin for a second after their last message, which would slow the next engine.
SPIN_SECONDS = 1.2


def main(fd: str, model: str, options: str) -> None:
    engine = LLM(
        model,
        kv_cache_memory_bytes=1 << 30,
        enable_prefix_caching=False,
        skip_tokenizer_init=True,
        **json.loads(options),
    )

    def run(prompts: Prompts, count: int) -> tuple[float, list[list[int]]]:
        sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        started = time.perf_counter()
        results = engine.generate(requests, sampling, use_tqdm=False)
        seconds = time.perf_counter() - started
        time.sleep(SPIN_SECONDS if envs.VLLM_ENABLE_V1_MULTIPROCESSING else 0)
        return seconds, [list(result.outputs[0].token_ids) for result in results]

    serve(fd, run)


if __name__ == "__main__":
    main(*sys.argv[1:])
