"""Prompts whose tokens would show on the link, and the search for them there."""

import random
import struct

from stepring.v1 import executor_pb2 as pb
from stepring.v1.layerwise_pb2 import EdgeMessage

SMALL = {"kv_blocks": 48, "max_model_len": 256}
# Above every length and block id, so that a token id cannot be mistaken for one.
LOWEST_TOKEN, VOCAB_SIZE = 256, 8192


def prompts_of(*lengths):
    numbers = random.Random(sum(lengths))
    return [numbers.choices(range(LOWEST_TOKEN, VOCAB_SIZE), k=length) for length in lengths]


def assert_recorded_no_tokens(tap, token_ids):
    """In any field, or packed in the hidden states as protobuf, numpy or torch would pack them."""
    assert {method for method, *_ in tap.received} == {"/stepring.v1.Layerwise/Pair"}
    assert {key for _, metadata, _ in tap.received for key, _ in metadata} <= {"user-agent"}
    secret = {token for ids in token_ids for token in ids if token >= LOWEST_TOKEN}
    runs = [ids[at : at + 4] for ids in token_ids for at in range(len(ids) - 3)]
    packed = {struct.pack(f"<4{kind}", *run) for run in runs for kind in "Hiqf"}
    packed |= {pb.StepResult(token_ids=run).SerializeToString()[2:] for run in runs}
    assert len(secret) > 20
    assert tap.passes

    def numbers(message):
        for field, value in message.ListFields():
            if field.message_type:
                yield from numbers(value)
            elif not isinstance(value, bytes):
                yield from [value] if isinstance(value, int) else value

    for *_, data in tap.received:
        message = EdgeMessage.FromString(data)
        message.DiscardUnknownFields()
        assert message.ByteSize() == len(data)
        assert secret.isdisjoint(numbers(message))
        assert len(message.forward.hidden) == sum(message.forward.lengths) * 128 * 4
        assert not any(each in data for each in packed)
