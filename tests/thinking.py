import asyncio

from tokenizers import Tokenizer

from stepring import AsyncClient, Scheduler
from tests.checkpoints import tiny_checkpoint
from tests.daemon import complete

START, STOP, END_OF_TURN = 512, 513, 514
TEXT = "\nOK</think>\n"


def reasoning_checkpoint(folder, **config):
    """Its tokenizer is that of a smaller model, with three tokens added."""
    tiny_checkpoint(folder, "qwen3", vocab_size=START)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<|im_end|>"])
    tiny_checkpoint(folder, "qwen3", vocab_size=520, eos_token_id=END_OF_TURN, **config)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def encode(folder, text):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def assert_cut_at(budget, reference, prompt, output, text):
    """The model's own tokens, then the text, then the model's own again."""
    end = budget + len(text)
    assert output[budget:end] == text
    if budget:
        reference.assert_greedy(prompt, output[:budget])
    reference.assert_greedy(prompt + output[:end], output[end:])


def think(daemon, requests, max_tokens, **options):
    """The output for each pair of a prompt and a budget, all run together."""

    async def run():
        async with AsyncClient(daemon.address) as client, Scheduler(client, **options) as scheduler:
            return await asyncio.gather(
                *(
                    complete(scheduler, prompt, max_tokens=max_tokens, thinking_budget=budget)
                    for prompt, budget in requests
                )
            )

    return asyncio.run(run())
