from functools import partial

import pytest
import torch

from stepring.v1 import executor_pb2 as pb
from tests.conformance.rounding import assert_drawn
from tests.conformance.support import KV_BLOCKS, generate, sequence
from tests.daemon import prefill, tokens_by_row


def test_info_describes_the_cache(served, target):
    config, kv = served.reference.model.config, served.info.kv
    assert (served.info.backend, served.info.device) == (target["backend"], target["device"])
    assert served.info.model.dtype == kv.layout.dtype == target["dtype"]
    assert served.info.model.vocab_size == config.vocab_size
    assert kv.device_blocks == KV_BLOCKS
    assert kv.layout.layers == config.num_hidden_layers
    assert kv.layout.kv_heads == config.num_key_value_heads
    values = 2 * kv.layout.layers * kv.block_size * kv.layout.kv_heads * kv.layout.head_dim
    assert kv.layout.block_bytes == values * getattr(torch, target["dtype"]).itemsize
    assert kv.host_blocks == 2**28 // kv.layout.block_bytes


def test_one_sequence_alone(served, stream):
    prompt = served.prompt(30)
    [output] = generate(stream, sequence(1, prompt, *served.tables(42)), count=12)
    assert len(output) == 12
    served.reference.assert_greedy(prompt, output)


def test_ragged_batch_on_scattered_blocks(served, stream):
    prompts = [served.prompt(length) for length in (1, 15, 16, 17, 70)]
    tables = served.tables(*(len(prompt) + 6 for prompt in prompts))
    outputs = generate(stream, *map(sequence, range(5), prompts, tables), count=6)
    for prompt, output in zip(prompts, outputs, strict=True):
        served.reference.assert_greedy(prompt, output)


def test_chunks_share_steps_with_a_decode_while_tables_grow(served, stream):
    short, long = served.prompt(5), served.prompt(2 * served.block_size + 9)
    short_table, long_table = served.tables(10, len(long))
    decoded = list(stream.run(prefill(sequence(1, short, short_table))).token_ids)
    stream.run(pb.Step(new_sequences=[sequence(2, long, [])]))

    rows = []
    chunks = (served.block_size - 3, served.block_size, 12)
    for chunk, block in zip(chunks, long_table, strict=True):
        step = pb.Step(
            sequence_ids=[2, 1],
            token_counts=[chunk, 1],
            new_block_counts=[1, 0],
            new_block_ids=[block],
        )
        chunk_tokens, decode_tokens = tokens_by_row(stream.run(step))
        rows.append(chunk_tokens)
        decoded += decode_tokens

    assert [len(row) for row in rows] == [0, 0, 1]
    served.reference.assert_greedy(long, rows[-1])
    served.reference.assert_greedy(short, decoded)


def test_a_sequence_can_sit_out_steps_dummy_ones_too(served, stream):
    prompts = served.prompt(9), served.prompt(20)
    added = map(sequence, (0, 1), prompts, served.tables(16, 30))
    outputs = tokens_by_row(stream.run(prefill(*added)))
    for id_ in (0, 0, 1, 1, 0):
        assert not stream.run(pb.Step(dummy=True)).token_ids
        outputs[id_] += stream.run(pb.Step(sequence_ids=[id_])).token_ids
    for prompt, output in zip(prompts, outputs, strict=True):
        served.reference.assert_greedy(prompt, output)


def test_shared_prefix_blocks_are_read_and_not_recomputed(served, stream):
    size = served.block_size
    prefix, tail = served.prompt(size), served.prompt(4)
    [shared], [own], [other] = served.tables(size, size, size)
    generate(stream, sequence(1, [*prefix, 7], [shared, other]), count=1)
    # The tokens that are said to be computed are wrong here, so only the block can give the answer.
    [output] = generate(stream, sequence(1, [0] * size + tail, [shared, own], size), count=4)
    served.reference.assert_greedy(prefix + tail, output)


def test_a_new_lease_cannot_read_the_last_ones_kv(served):
    prompt, ([old], [copied], [swapped]) = served.prompt(9), served.tables(16, 16, 16)
    with served.daemon.client.open() as stream:
        generate(stream, sequence(1, prompt, [old]), count=1)
        stream.run(pb.Step(swap_out={"sources": [old], "targets": [0]}))
    claims = [sequence(block, [0] * 9, [block], computed=8) for block in (old, copied, swapped)]
    moves = {
        "copy": {"sources": [old], "targets": [copied]},
        "swap_in": {"sources": [0], "targets": [swapped]},
    }
    with served.daemon.client.open() as stream:
        result = stream.run(prefill(*claims, **moves))
    assert not result.token_ids
    assert [(each.code, each.field) for each in result.refused] == [
        (pb.CODE_FAILED_PRECONDITION, "computed_tokens")
    ] * 3


def test_two_rows_cannot_write_one_block(served, stream):
    prompts, [table] = (served.prompt(5), served.prompt(7)), served.tables(16)
    result = stream.run(prefill(sequence(1, prompts[0], table), sequence(2, prompts[1], table)))
    assert [(each.sequence_id, each.field) for each in result.refused] == [(2, "block_ids")]
    assert result.token_counts == [1, 0]
    served.reference.assert_greedy(prompts[0], result.token_ids)


@pytest.mark.parametrize("move", ["copy", "swap"])
def test_kv_survives_a_move_to_other_blocks(served, stream, move):
    prompt = served.prompt(served.block_size + 5)
    old, new = served.tables(len(prompt) + 6, len(prompt) + 6)
    [head] = generate(stream, sequence(1, prompt, old), count=3)

    moves = {"copy": pb.BlockPairs(sources=old, targets=new)}
    if move == "swap":
        host = [served.info.kv.host_blocks - 1, 0]
        intruder = sequence(2, served.prompt(len(prompt)), old)
        generate(stream, intruder, count=1, swap_out=pb.BlockPairs(sources=old, targets=host))
        moves = {"swap_in": pb.BlockPairs(sources=host, targets=new)}
    resumed = sequence(1, prompt + head, new, len(prompt) + 2, len(prompt))
    [tail] = generate(stream, resumed, count=3, **moves)
    served.reference.assert_greedy(prompt, head + tail)


def test_iterations_decode_until_each_sequence_stops(served, stream):
    prompts = [served.prompt(6) for _ in range(3)]
    tables = served.tables(16, 16, 16)
    # The same batch first, since another might round a close choice the other way.
    expected = generate(stream, *map(sequence, range(3), prompts, tables), count=3)[0]
    result = stream.run(
        prefill(
            sequence(0, prompts[0], tables[0], stop_token_ids=expected[-1:]),
            sequence(1, prompts[1], tables[1], max_tokens=4),
            sequence(2, prompts[2], tables[2]),
            iterations=6,
        )
    )
    outputs = tokens_by_row(result)
    assert [len(each) for each in outputs] == [expected.index(expected[-1]) + 1, 4, 6]
    assert [(each.sequence_id, each.reason) for each in result.stopped] == [
        (0, pb.FINISH_REASON_STOP),
        (1, pb.FINISH_REASON_LENGTH),
    ]
    result = stream.run(pb.Step(sequence_ids=[0, 1, 2]))
    assert (result.skipped_ids, result.token_counts) == ([0, 1], [0, 0, 1])
    outputs[2] += result.token_ids
    for prompt, output in zip(prompts, outputs, strict=True):
        served.reference.assert_greedy(prompt, output)


def test_logprobs_are_the_models_own(served, stream):
    prompt, tables = served.prompt(8), served.tables(16, 16)
    asking = sequence(2, prompt, tables[1], logprobs=3, temperature=2, seed=1)
    result = stream.run(prefill(sequence(1, prompt, tables[0]), asking, iterations=2))
    output = tokens_by_row(result)[1]
    expected = served.reference.logits(prompt + output[:1])[-2:].log_softmax(-1)
    close = partial(pytest.approx, abs=2 * served.tolerance)
    for entry, token, row in zip(result.logprobs, output, expected, strict=True):
        assert entry.sequence_id == 2
        assert entry.logprob == close(row[token].item())
        assert len(set(entry.top_token_ids)) == 3
        assert list(entry.top_logprobs) == close(row[list(entry.top_token_ids)].tolist())
        assert list(entry.top_logprobs) == close(row.topk(3).values.tolist())


@pytest.mark.parametrize("option", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_the_narrowest_filters_leave_the_greedy_token(served, stream, option):
    prompt = served.prompt(8)
    added = sequence(1, prompt, *served.tables(16), temperature=3, **option)
    served.reference.assert_greedy(prompt, *generate(stream, added, count=3))


def test_a_seed_gives_the_same_tokens_in_a_batch_and_after_a_recompute(served, stream):
    options = {
        "temperature": 1.2,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
        "presence_penalty": 0.5,
    }
    prompt, (first, second) = served.prompt(8), served.tables(16, 16)
    [alone] = generate(stream, sequence(1, prompt, first, seed=5, **options), count=8)
    other, batched = generate(
        stream,
        sequence(1, prompt, first, seed=6, **options),
        sequence(2, prompt, second, seed=5, **options),
        count=8,
    )
    resumed = sequence(1, prompt + alone[:4], first, prompt_length=8, seed=5, **options)
    [rest] = generate(stream, resumed, count=4)
    assert other != alone
    for output in alone, batched, alone[:4] + rest:
        assert_drawn(served.reference, prompt, output, pb.Sampling(seed=5, **options))
