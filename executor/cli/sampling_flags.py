"""The flags of `generate` that make a request's Sampling."""

import argparse
from pathlib import Path

from executor.cli.target import ranged, text
from stepring import Sampling, TextCodec
from stepring.v1.executor_pb2 import Choice, Grammar

UINT32 = ranged(int, 0, 2**32 - 1)


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--max-tokens", metavar="N", type=ranged(int, 1, 2**31), default=128, help="default 128")
    add("--min-tokens", metavar="N", type=UINT32, help="do not stop before N tokens")
    add("--temperature", metavar="T", type=ranged(float, 0, 100), help="default 0: greedy")
    add("--top-k", metavar="K", type=ranged(int, 0, 2**31), help="keep the K likeliest tokens")
    add(
        "--top-p", metavar="P", type=ranged(float, 0, 1), help="keep the likeliest that add up to P"
    )
    add("--seed", metavar="N", type=ranged(int, 0, 2**64 - 1), help="default: random for each")
    add(
        "--thinking-budget",
        metavar="N",
        type=UINT32,
        help="make a reasoning model answer after N tokens of thinking",
    )
    add("--ignore-eos", action="store_true", help="go on past the end of the text")
    add("--logit-bias", metavar="ID=BIAS", type=_bias, action="append", help="may be repeated")
    add("--allowed-token", metavar="ID", type=UINT32, action="append", help="no other; likewise")
    add("--bad-word", metavar="TEXT", type=text, action="append", help="never write it; likewise")
    add("--prompt-logprobs", action="store_true", help="add them to the lines of --json")

    add = (
        parser.add_argument_group("constrained output").add_mutually_exclusive_group().add_argument
    )
    add("--json-schema", metavar="FILE", type=_file_text, help="JSON that fits this schema")
    add("--json-object", action="store_true", help="any JSON object")
    add("--regex", type=text, help="text that matches it")
    add("--choice", metavar="TEXT", type=text, action="append", help="one of these; repeat it")
    add("--grammar", metavar="FILE", type=_file_text, help="in GBNF or Lark")


def sampling_from(flags: argparse.Namespace, codec: TextCodec | None) -> Sampling:
    """Bad words need the `codec`."""
    sampling = Sampling(
        max_tokens=flags.max_tokens,
        min_tokens=flags.min_tokens,
        temperature=flags.temperature,
        top_k=flags.top_k,
        top_p=flags.top_p,
        seed=flags.seed,
        thinking_budget=flags.thinking_budget,
        logit_bias=dict(flags.logit_bias or ()),
        allowed_token_ids=flags.allowed_token,
        prompt_logprobs=0 if flags.prompt_logprobs else None,
        grammar=_grammar(flags),
    )
    if flags.bad_word:
        assert codec
        sampling.bad_words.extend(codec.spellings(flags.bad_word))
    return sampling


def _grammar(flags: argparse.Namespace) -> Grammar | None:
    grammar = Grammar(
        json_schema=flags.json_schema,
        regex=flags.regex,
        choice=Choice(texts=flags.choice) if flags.choice else None,
        context_free=flags.grammar,
        # A bare prompt is no turn of a chat, which a reasoning model would begin by thinking.
        includes_thinking=not flags.chat and flags.thinking_budget is None,
    )
    if flags.json_object:
        grammar.json_object = True
    return grammar if grammar.WhichOneof("kind") else None


def _bias(argument: str) -> tuple[int, float]:
    token, _, bias = argument.partition("=")
    try:
        return UINT32(token), ranged(float, -100, 100)(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{argument!r} is not like 504=-2.5") from None


def _file_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8") from None
