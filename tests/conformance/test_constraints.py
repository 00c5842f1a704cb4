"""Grammars, token rules and prompt logprobs on every backend, against transformers."""

import pytest

from stepring import TextCodec
from stepring.v1 import executor_pb2 as pb
from tests.conformance.rounding import assert_prompt_logprobs
from tests.conformance.support import generate, sequence
from tests.daemon import prefill, tokens_by_row


def test_prompt_logprobs_come_in_chunks_beside_other_rows_and_after_a_shared_prefix(served, stream):
    size = served.block_size
    plain, asking = served.prompt(5), served.prompt(size + 9)
    plain_table, table, [own_block] = served.tables(9, len(asking) + 2, 1)
    added = sequence(1, plain, plain_table), sequence(2, asking, table, prompt_logprobs=3)
    stream.send(pb.Step(new_sequences=added, sequence_ids=[1, 2], token_counts=[5, 7]))
    stream.send(pb.Step(sequence_ids=[1, 2]))
    stream.send(pb.Step(sequence_ids=[2, 1], token_counts=[size + 1, 1], iterations=2))
    parts = [part for _ in range(3) for part in stream.receive().result.prompt_logprobs]
    assert [(part.sequence_id, part.position) for part in parts] == [(2, 1), (2, 8), (2, 9)]
    entries = [entry for part in parts for entry in part.entries]
    assert_prompt_logprobs(served.reference, asking, entries, top=3)

    # Resumed, with two tokens of output that get no entry.
    tokens, shared = asking + served.prompt(2), [table[0], own_block]
    resumed = sequence(3, tokens, shared, size, len(asking), prompt_logprobs=0)
    [part] = stream.run(prefill(resumed)).prompt_logprobs
    assert part.position == size + 1
    assert_prompt_logprobs(served.reference, asking, part.entries, first=size + 1)


def test_token_rules_leave_the_best_of_the_rest(served, stream):
    prompt = served.prompt(4)
    first, second = served.reference.greedy(prompt, 2)
    allowed = served.prompt(9)
    options = [
        {"allowed_token_ids": allowed},
        {"logit_bias": {allowed[0]: 100}},
        {"min_tokens": 2, "stop_token_ids": [first]},
        {"bad_words": [pb.TokenIds(token_ids=[first, second])]},
    ]
    tables = served.tables(*[6] * len(options))
    added = [sequence(i, prompt, tables[i], **each) for i, each in enumerate(options)]
    narrowed, biased, longer, censored = generate(stream, *added, count=2)
    scores = served.reference.logits(prompt + narrowed[:1])[-2:]
    assert set(narrowed) <= set(allowed)
    assert scores[[0, 1], narrowed] == pytest.approx(
        scores[:, allowed].amax(1), abs=served.tolerance
    )
    assert biased == [allowed[0]] * 2
    assert len(longer) == 2
    assert first not in longer
    assert censored != [first, second]


def test_a_grammar_ends_its_output_and_a_dead_end_fails_one_sequence_alone(served, stream):
    client, prompt, stop = served.daemon.client, served.prompt(4), 1
    grammar = client.compile_grammar(pb.Grammar(choice={"texts": ["yes", "no"]}))
    tables = served.tables(12, 12, 12)
    stuck = {"allowed_token_ids": [5], "bad_words": [pb.TokenIds(token_ids=[5, 5])]}
    added = [
        sequence(0, prompt, tables[0], grammar=grammar, stop_token_ids=[stop], temperature=1),
        sequence(1, prompt, tables[1], **stuck),
        sequence(2, prompt, tables[2]),
    ]
    stream.send(prefill(*added))
    for _ in range(2):
        stream.send(pb.Step(sequence_ids=[0, 1, 2], iterations=2))
    results = [stream.receive().result for _ in range(3)]
    by_step = map(tokens_by_row, results)
    chosen, cut, plain = ([t for row in rows for t in row] for rows in zip(*by_step, strict=True))
    assert TextCodec(client.tokenizer()).decode(chosen[:-1]) in ("yes", "no")
    assert chosen[-1] in (stop, *served.info.model.eos_token_ids)
    [refusal] = results[1].refused
    assert (cut, refusal.sequence_id, refusal.field) == ([5], 1, "sampling.bad_words")
    assert 1 in results[2].skipped_ids
    served.reference.assert_greedy(prompt, plain)

    stream.run(pb.Cleanup(sequence_ids=[1]))
    [output] = generate(stream, sequence(1, [*prompt, 5, 7], tables[1], computed=5), count=2)
    served.reference.assert_greedy([*prompt, 5, 7], output)
