"""Text comes out the same however its tokens are cut into outputs."""

import random
import re

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from stepring import Output, TextCodec
from stepring.gateway.choice import Choice
from stepring.v1 import executor_pb2 as pb

LETTERS = "ab é世🙂"


@pytest.fixture(params=["byte level", "byte fallback"])
def codec(request, tiny_llama):
    if request.param == "byte level":
        return TextCodec(pb.Tokenizer(tokenizer_json=(tiny_llama / "tokenizer.json").read_text()))
    # As in Llama 2 and Mistral: a text starts with a space that decoding takes off again.
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocab = {token: id_ for id_, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return TextCodec(pb.Tokenizer(tokenizer_json=tokenizer.to_str()))


def pieces(choice, ids, rng):
    while True:
        count = rng.randint(1, 3)
        output, ids = ids[:count], ids[count:]
        yield (piece := choice.take(Output(output, [], None if ids else "length")))
        if piece.finish_reason:
            return


def test_no_character_is_split_and_no_stop_string_shown(codec):
    for rng in map(random.Random, range(300)):
        prompt, text, stop = ("".join(rng.choices(LETTERS, k=k)) for k in (3, 30, 2))
        prompt += "b"
        before = codec.encode(prompt)
        ids = codec.encode(prompt + text)[len(before) :]
        got = list(pieces(Choice(0, codec.streaming_decoder(before), [stop]), ids, rng))
        assert "".join(piece.text for piece in got) == text.partition(stop)[0]
        assert got[-1].finish_reason == ("stop" if stop in text else "length")
        assert b"".join(map(codec.token_bytes, ids)) == text.encode()


def test_bytes_that_are_no_text_lose_nothing_around_them(codec):
    start, half, end = codec.encode("aé"), codec.encode("世")[-3:-1], codec.encode("b")[-1:]
    choice = Choice(0, codec.streaming_decoder(), [])
    texts = [each.text for each in pieces(choice, start + half + end + half, random.Random(0))]
    assert re.fullmatch("aé\ufffd+b\ufffd+", "".join(texts))
