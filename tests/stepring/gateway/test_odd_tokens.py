"""Tokens that are half characters, special, or spelled like others."""

import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from stepring import Output, TextCodec
from stepring.detokenizer import MAX_HELD
from stepring.gateway.choice import Choice
from stepring.gateway.logprobs import LogprobsWriter, pack
from stepring.v1 import executor_pb2 as pb

WORLD = "世".encode()
STRADDLING, TURN, END, UNKNOWN = 256, 257, 258, 1000
LETTER_A = 256


class CountingCodec(TextCodec):
    tokens_decoded = 0

    def decode(self, token_ids):
        self.tokens_decoded += len(token_ids)
        return super().decode(token_ids)


def codec_of(tokens, decoder):
    """Each byte's id is its value."""
    tokenizer = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoder
    tokenizer.add_special_tokens(["<|turn|>", "<|end|>"])
    return CountingCodec(pb.Tokenizer(tokenizer_json=tokenizer.to_str()))


def byte_level():
    letters = bytes_to_unicode()
    straddling = "".join(letters[byte] for byte in WORLD[1:] + WORLD[:1])
    return codec_of([*(letters[byte] for byte in range(256)), straddling], decoders.ByteLevel())


def byte_fallback():
    decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return codec_of([*(f"<0x{byte:02X}>" for byte in range(256)), "a"], decoder)


@pytest.mark.parametrize(
    ("make", "ids"),
    [
        (byte_level, [WORLD[0]] + [STRADDLING] * 5000),
        (byte_level, [WORLD[0]] * 5000),
        (byte_level, [WORLD[0], *[UNKNOWN] * 5000, *WORLD[1:]]),
        (byte_fallback, [WORLD[0]] * 5000 + [*WORLD] * 20 + [LETTER_A, *WORLD]),
    ],
)
def test_tokens_that_end_in_half_a_character_are_streamed_in_linear_time(make, ids):
    codec = make()
    decoder = codec.streaming_decoder()
    streamed, rest = "".join(map(decoder, ids)), decoder.held_back()
    assert codec.tokens_decoded < 2 * MAX_HELD * len(ids)
    assert len(rest) <= MAX_HELD
    assert streamed + rest == codec.decode(ids)


def test_any_tokens_stream_as_they_decode():
    codec = byte_level()
    for rng in map(random.Random, range(200)):
        tokens = [*"世🙂\ufffd".encode(), STRADDLING, UNKNOWN, TURN, 0xFF, ord("a")]
        ids = rng.choices(tokens, [rng.random() ** 4 for _ in tokens], k=150)
        decoder = codec.streaming_decoder()
        assert "".join(map(decoder, ids)) + decoder.held_back() == codec.decode(ids)


@pytest.mark.parametrize(
    ("stop", "written", "text", "count"),
    [
        ("<|turn|>", [*b"ok", TURN, *b"xyz"], "ok", 3),
        ("<|turn|>", [*b"ok<|turn|>xyz"], "ok", 10),
        ("\n<|turn|>me", [*b"a\n", TURN, *b"m\n", TURN, *b"me!"], "a\nm", 8),
        ("<|end|><|turn|>", [TURN, *b"a", END, *b"b", END, TURN, *b"c"], "ab", 6),
        ("ab", [*b"xa", TURN, *b"by"], "x", 4),
        ("turn", [*b"a", TURN, *b"b"], "ab", None),
        ("<|turn|>x", [*b"a", TURN], "a", None),
    ],
)
def test_a_stop_string_may_name_special_tokens(stop, written, text, count):
    choice, deltas = Choice(0, byte_level().streaming_decoder(), [stop]), []
    while not (deltas and deltas[-1].finish_reason):
        ending = "length" if len(deltas) == len(written) - 1 else None
        deltas.append(choice.take(Output([written[len(deltas)]], [], ending)))
    assert "".join(each.text for each in deltas) == text
    expected = (count, "stop") if count else (len(written), "length")
    assert (len(deltas), deltas[-1].finish_reason) == expected


@pytest.mark.parametrize(("sampled", "logprob"), [(LETTER_A, -0.25), (ord("a"), -8)])
def test_of_tokens_that_are_spelled_alike_the_likelier_is_shown(sampled, logprob):
    top = {LETTER_A: -0.25, ord("a"): -8, ord('"'): -float("inf")}
    scores = pb.Logprobs(logprob=logprob, top_token_ids=top, top_logprobs=top.values())
    fragments = LogprobsWriter(byte_fallback()).for_completion([pack(sampled, 7, scores)])
    assert json.loads("".join(fragments)) == {
        "tokens": ["a"],
        "token_logprobs": [logprob],
        "top_logprobs": [{"a": -0.25, '"': -9999}],
        "text_offset": [7],
    }
