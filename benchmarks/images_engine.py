"""Like vllm_engine.py, for the prompts of images.py."""

import json
import sys
import time

from vllm import LLM, SamplingParams
from vllm.multimodal.media import ImageMediaIO

from benchmarks.held import Prompts, serve
from benchmarks.images import unpacked
from benchmarks.vllm_engine import SPIN_SECONDS


def main(fd: str, model: str, options: str) -> None:
    engine = LLM(
        model, kv_cache_memory_bytes=1 << 30, enable_prefix_caching=False, **json.loads(options)
    )
    decode = ImageMediaIO().load_bytes

    def run(prompts: Prompts, count: int) -> tuple[float, list[list[int]]]:
        sampling = SamplingParams(
            temperature=0, max_tokens=count, ignore_eos=True, detokenize=False
        )
        files = list(map(unpacked, prompts))
        started = time.perf_counter()
        requests = [
            {"prompt_token_ids": ids, "multi_modal_data": {"image": decode(file)}}
            for ids, file in files
        ]
        results = engine.generate(requests, sampling, use_tqdm=False)
        seconds = time.perf_counter() - started
        time.sleep(SPIN_SECONDS)
        return seconds, [list(result.outputs[0].token_ids) for result in results]

    serve(fd, run)


if __name__ == "__main__":
    main(*sys.argv[1:])
