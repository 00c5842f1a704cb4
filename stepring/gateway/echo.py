"""A completion's prompt, as the start of its answer."""

from collections.abc import Iterator, Sequence

from stepring import TextCodec
from stepring.gateway.choice import Delta
from stepring.gateway.logprobs import pack
from stepring.v1 import executor_pb2 as pb

TOKENS_AT_ONCE = 32


def echo(
    index: int,
    codec: TextCodec,
    token_ids: Sequence[int],
    text: str | None,
    logprobs: Sequence[pb.Logprobs] | None,
) -> Iterator[Delta]:
    """In deltas that each take little work. `text` is the prompt, if it was given as one."""
    decoder, length = codec.streaming_decoder(), 0
    for start in range(0, len(token_ids), TOKENS_AT_ONCE):
        delta, begin = Delta(index), length
        for position, id_ in enumerate(token_ids[start : start + TOKENS_AT_ONCE], start):
            if logprobs is not None:
                scores = logprobs[position - 1] if position else None
                delta.scored_tokens.append(pack(id_, length, scores))
            piece = decoder(id_)
            # The tokenizer may have added it, and then it is not in the text.
            if (special := decoder.special_spelling(id_)) and (
                text is None or text.startswith(special, length)
            ):
                piece = special
            delta.text += piece
            length = length + len(piece) if text is None else min(length + len(piece), len(text))
        is_last = start + TOKENS_AT_ONCE >= len(token_ids)
        if text is not None:  # as it was written, whatever the tokenizer has made of it
            delta.text = text[begin : None if is_last else length]
        elif is_last:
            delta.text += decoder.held_back()
        yield delta
