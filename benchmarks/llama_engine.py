"""The program that holds llama.cpp. It calls libllama's C API, with no server in between.

Flash attention, the KV type and the batch sizes are the library's defaults.
"""

import sys
import time

import llama_cpp as llama
from llama_cpp._logger import set_verbose

from benchmarks.held import Prompts, serve

SEQUENCES, SEQUENCE_TOKENS = 16, 256


def main(fd: str, file: str, threads: str) -> None:
    set_verbose(False)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(file.encode(), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_seq_max = SEQUENCES * SEQUENCE_TOKENS, SEQUENCES
    options.n_threads = options.n_threads_batch = int(threads)
    if not (context := model and llama.llama_init_from_model(model, options)):
        sys.exit(f"llama.cpp could not load {file}")
    batch = llama.llama_batch_init(options.n_batch, 0, 1)
    sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_greedy())

    def step(sequences: Prompts, computed: list[int]) -> None:
        """Computes the rest of each sequence, and appends a token to it."""
        row, last_rows = 0, []
        for index, tokens in enumerate(sequences):
            for position in range(computed[index], len(tokens)):
                batch.token[row], batch.pos[row] = tokens[position], position
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, index
                batch.logits[row] = position == len(tokens) - 1
                row += 1
            computed[index] = len(tokens)
            last_rows.append(row - 1)
        batch.n_tokens = row
        if status := llama.llama_decode(context, batch):
            sys.exit(f"llama_decode failed with {status}")
        for tokens, row in zip(sequences, last_rows, strict=True):
            tokens.append(llama.llama_sampler_sample(sampler, context, row))

    def run(prompts: Prompts, count: int) -> tuple[float, list[list[int]]]:
        if sum(map(len, prompts)) > options.n_batch:
            sys.exit(f"the prompts do not fit in one batch of {options.n_batch} tokens")
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        computed = [0] * len(prompts)
        started = time.perf_counter()
        for _ in range(count):
            step(prompts, computed)
        return time.perf_counter() - started, [tokens[-count:] for tokens in prompts]

    serve(fd, run)


if __name__ == "__main__":
    main(*sys.argv[1:])
