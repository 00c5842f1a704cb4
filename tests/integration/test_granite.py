"""A real model with experts, through the daemon, on two ranks."""

import json

import pytest
from tokenizers import Tokenizer

from tests.checkpoints import granite
from tests.daemon import run_daemon
from tests.reference import Reference

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "A ring buffer is a queue of fixed size whose ends are joined, so that a writer and a reader",
]
TOKENS = 16


@pytest.mark.timeout(1800)  # the download is 2.7 GB
def test_expert_parallel_gives_transformers_greedy_tokens(tmp_path):
    folder = granite()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompts = [tokenizer.encode(text).ids for text in PROMPTS]
    path = tmp_path / "prompts.jsonl"
    path.write_text("".join(f"{json.dumps({'prompt_token_ids': ids})}\n" for ids in prompts))

    small = {"max_model_len": 256, "max_step_tokens": 256, "kv_blocks": 32, "swap_gib": 0}
    options = {"backend": "torch", "device": "cpu", "memory_fraction": 0.9, **small}
    with run_daemon(folder, tp=2, ep=2, **options) as daemon:
        assert len(daemon.worker_pids) == 2
        flags = "--input", path, "--max-tokens", TOKENS, "--ignore-eos", "--json"
        result = daemon.cli("generate", *flags)
    assert result.returncode == 0, result.stderr

    reference = Reference(folder)  # only now, as each copy of the model takes 5 GiB
    for prompt, line in zip(prompts, result.stdout.splitlines(), strict=True):
        output = json.loads(line)["token_ids"]
        assert len(output) == TOKENS
        reference.assert_greedy(prompt, output)
