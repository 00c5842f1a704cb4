"""The sizes of the conformance suite's models and caches, and its plainest requests."""

from stepring.v1 import executor_pb2 as pb
from tests.daemon import prefill, tokens_by_row

KV_BLOCKS = 24
# Heads of 128, the size that every accelerator's attention kernels take.
TINY = {"hidden_size": 512, "head_dim": 128, "max_position_embeddings": 2048}


def generate(stream, *sequences, count, **fields):
    """Prefills, decodes until each has `count` tokens, and cleans up."""
    outputs = tokens_by_row(stream.run(prefill(*sequences, **fields)))
    ids = [each.id for each in sequences]
    for _ in range(count - 1):
        stream.send(pb.Step(sequence_ids=ids))
    for _ in range(count - 1):
        for output, tokens in zip(outputs, tokens_by_row(stream.receive().result), strict=True):
            output += tokens
    stream.run(pb.Cleanup(sequence_ids=ids))
    return outputs


def sequence(id_, prompt, table, computed=0, prompt_length=0, **sampling):
    return pb.NewSequence(
        id=id_,
        token_ids=prompt,
        block_ids=table,
        computed_tokens=computed,
        prompt_length=prompt_length,
        sampling=pb.Sampling(**sampling),
    )
