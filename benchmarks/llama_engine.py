"""The program that holds llama.cpp. It calls libllama's C API, with no server in between.

Its arguments are the model's file and the threads, and for speculation the tokens to match and the
most to draft. The KV type and the batch sizes are the library's defaults, as is flash attention
without speculation.
"""

import ctypes
import sys
import time
from pathlib import Path

import llama_cpp as llama
from llama_cpp._logger import set_verbose

from benchmarks.held import Prompts, serve

SEQUENCES, SEQUENCE_TOKENS = 16, 256
LONG_SEQUENCE_TOKENS = 512  # of the one sequence that speculates
LOOKUP_LIBRARY = Path(__file__).parents[1] / "build/llama-lookup/lookup.so"


class Lookup:
    """llama.cpp's own search for a draft."""

    def __init__(self, matched: int, most: int) -> None:
        self._library, self._sizes = ctypes.CDLL(str(LOOKUP_LIBRARY)), (matched, most)
        self._draft = (ctypes.c_int32 * most)()

    def __call__(self, tokens: list[int]) -> list[int]:
        given = (ctypes.c_int32 * len(tokens))(*tokens)
        return self._draft[: self._library.lookup(given, len(tokens), *self._sizes, self._draft)]


def main(fd: str, file: str, threads: str, *sizes: str) -> None:
    lookup = Lookup(*map(int, sizes)) if sizes else None
    set_verbose(False)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(file.encode(), llama.llama_model_default_params())
    options = llama.llama_context_default_params()
    options.n_ctx, options.n_seq_max = SEQUENCES * SEQUENCE_TOKENS, SEQUENCES
    if lookup:
        options.n_ctx, options.n_seq_max = LONG_SEQUENCE_TOKENS, 1
        # On a CPU, drafts take twice as long with it.
        options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
    options.n_threads = options.n_threads_batch = int(threads)
    if not (context := model and llama.llama_init_from_model(model, options)):
        sys.exit(f"llama.cpp could not load {file}")
    batch = llama.llama_batch_init(options.n_batch, 0, 1)
    sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_greedy())

    memory = llama.llama_get_memory(context)

    def step(sequences: Prompts, computed: list[int], draft: list[int]) -> None:
        """Computes the rest of each sequence, and appends a token to it. A `draft` is for a single
        sequence, which also gets the part of it that the model agrees with."""
        row, last_rows = 0, []
        for index, tokens in enumerate(sequences):
            for position, token in enumerate(tokens[computed[index] :] + draft, computed[index]):
                batch.token[row], batch.pos[row] = token, position
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, index
                batch.logits[row] = position >= len(tokens) - 1
                row += 1
            last_rows.append(row - 1 - len(draft))
        batch.n_tokens = row
        if status := llama.llama_decode(context, batch):
            sys.exit(f"llama_decode failed with {status}")
        for index, (tokens, last_row) in enumerate(zip(sequences, last_rows, strict=True)):
            for row, guess in enumerate([*draft, None], last_row):
                tokens.append(llama.llama_sampler_sample(sampler, context, row))
                if tokens[-1] != guess:
                    break
            computed[index] = len(tokens) - 1
            if draft:
                llama.llama_memory_seq_rm(memory, index, computed[index], -1)

    def run(prompts: Prompts, count: int) -> tuple[float, list[list[int]]]:
        if sum(map(len, prompts)) > options.n_batch:
            sys.exit(f"the prompts do not fit in one batch of {options.n_batch} tokens")
        llama.llama_memory_clear(memory, False)
        computed, end = [0] * len(prompts), len(prompts[0]) + count
        started = time.perf_counter()
        while left := end - len(prompts[0]):
            draft = lookup(prompts[0])[: left - 1] if lookup and computed[0] else []
            step(prompts, computed, draft)
        return time.perf_counter() - started, [tokens[-count:] for tokens in prompts]

    serve(fd, run)


if __name__ == "__main__":
    main(*sys.argv[1:])
