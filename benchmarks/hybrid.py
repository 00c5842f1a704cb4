"""Tokens/s of a small Qwen3.5 with random weights, against vLLM's own `mp` executor.

stepring's side has its own products and convolution on a CPU, so this measures those too.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.race import random_prompt
from benchmarks.vllm_executor import Case, against_mp
from tests.hybrid import hybrid_checkpoint

VOCAB_SIZE = 8192
# The family's order of layers and sizes of heads, at a width that a CPU runs in bfloat16.
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 896,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# vLLM takes its states from its blocks too, so it gets as many as fit.
OPTIONS = {"num_gpu_blocks_override": None, "language_model_only": True}


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        model = hybrid_checkpoint(Path(folder), "qwen3_5", **SHAPE)
        prompt = partial(random_prompt, vocab_size=VOCAB_SIZE)
        yield from against_mp(Case(model, "bfloat16", options=OPTIONS, prompt=prompt))
