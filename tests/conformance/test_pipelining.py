"""Requests that are all sent before any answer is read, so that overlap has passes to run ahead."""

import pytest

from stepring.v1 import executor_pb2 as pb
from tests.conformance.rounding import assert_drawn
from tests.conformance.support import generate, sequence
from tests.daemon import prefill
from tests.pipelines import assert_logprobs, decodes, pipeline


@pytest.mark.parametrize("next_slot", ["in its own block", "in a new block"])
@pytest.mark.parametrize("reason", [pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH])
def test_rows_behind_a_stop_are_skipped_and_write_nothing(served, stream, next_slot, reason):
    size, grows = served.block_size, next_slot == "in a new block"
    prompt, other, witness = served.prompt(size - 1 if grows else 2), *map(served.prompt, (4, 6))
    [own], [spare], table = served.tables(size, size, 16)

    def start(**stop):
        stopping = sequence(1, prompt, [own], temperature=5, seed=1, **stop)
        return [prefill(sequence(2, other, table), stopping), pb.Step(sequence_ids=[2, 1])]

    def run(*steps, watched=spare):
        """Also gives what a sequence makes of the slots that the next rows would write."""
        generate(stream, sequence(3, witness, [spare]), count=1)
        probe = sequence(3, witness, [watched], computed=5, logprobs=5)
        ran = pipeline(stream, *steps, prefill(probe), pb.Cleanup(sequence_ids=[1, 2, 3]))
        return ran, ran.logprobs[3]

    unstopped, untouched = run(*start())
    first, second = unstopped.tokens[1]
    assert first != second
    stop = {"stop_token_ids": [second]} if reason == pb.FINISH_REASON_STOP else {"max_tokens": 2}
    late = pb.Step(sequence_ids=[2, 1], copy={"sources": [spare], "targets": [own]})
    if grows:
        late = pb.Step(sequence_ids=[2, 1], new_block_counts=[0, 1], new_block_ids=[spare])
    ran, found = run(*start(**stop), late, *decodes([1, 2], 2), watched=spare if grows else own)

    assert ran.tokens[1] == [first, second]
    results = ran.results[:5]
    assert [list(each.skipped_ids) for each in results] == [[], [], [1], [1], [1]]
    assert [[s.reason for s in each.stopped] for each in results] == [[], [reason], [], [], []]
    assert [each.computed_tokens for each in results[1:]] == [2, 1, 1, 1]
    assert len(ran.tokens[2]) == 5
    served.reference.assert_greedy(other, ran.tokens[2])
    assert found == untouched


def test_an_id_and_its_blocks_are_used_again_right_behind_a_running_step(served, stream):
    prompts, other = [served.prompt(length) for length in (9, 4, 1, 7)], served.prompt(5)
    table, other_table = served.tables(16, 16)
    requests = [prefill(sequence(2, other, other_table))]
    for prompt in prompts:
        added = prefill(sequence(1, prompt, table, frequency_penalty=1))
        requests += [added, *decodes([2, 1], 2), pb.Cleanup(sequence_ids=[1])]
    ran = pipeline(stream, *requests)
    assert (len(ran.tokens[1]), len(ran.tokens[2])) == (12, 9)
    for index, prompt in enumerate(prompts):
        output = ran.tokens[1][3 * index : 3 * index + 3]
        assert_drawn(served.reference, prompt, output, pb.Sampling(frequency_penalty=1))
    served.reference.assert_greedy(other, ran.tokens[2])


def test_penalties_and_logprobs_count_the_token_that_is_still_on_its_way(served, stream):
    options = [
        {"frequency_penalty": 2, "presence_penalty": 2},
        # These make the last token the likeliest to come again.
        {"frequency_penalty": -2, "presence_penalty": -2, "temperature": 1.5, "seed": 3},
        {"repetition_penalty": 0.5, "temperature": 2, "seed": 4, "top_k": 40},
        {"repetition_penalty": 3, "temperature": 1, "seed": 5},
    ]
    prompts, ids = [served.prompt(3 + id_) for id_ in range(4)], [0, 1, 2, 3]
    tables = served.tables(16, 16, 16, 16)
    added = [sequence(i, prompts[i], tables[i], logprobs=i, **options[i]) for i in ids]
    ran = pipeline(stream, prefill(*added), *decodes(ids, 4), *decodes(ids[::-1], 2, iterations=2))
    for id_, prompt in enumerate(prompts):
        output = ran.tokens[id_]
        assert len(output) == 9
        assert_drawn(served.reference, prompt, output, pb.Sampling(**options[id_]))
        assert_logprobs(served.reference, prompt, output, ran.logprobs[id_])


def test_blocks_are_swapped_and_copied_between_running_steps(served, stream):
    prompt, intruder, other = map(served.prompt, (12, 14, 5))
    old, new, last, table = served.tables(16, 16, 16, 16)
    host = [served.info.kv.host_blocks - 1]

    def resumed(id_, blocks, **moves):
        added = sequence(id_, prompt, blocks, computed=len(prompt) - 1)
        return pb.Step(new_sequences=[added], sequence_ids=[id_, 0], **moves)

    ran = pipeline(
        stream,
        prefill(sequence(0, other, table), sequence(1, prompt, old)),
        pb.Cleanup(sequence_ids=[1]),
        prefill(sequence(2, intruder, old), swap_out=pb.BlockPairs(sources=old, targets=host)),
        resumed(3, new, swap_in=pb.BlockPairs(sources=host, targets=new)),
        # The host's block is written again while the last step may still be reading it.
        pb.Step(sequence_ids=[0, 3, 2], swap_out=pb.BlockPairs(sources=old, targets=host)),
        resumed(4, last, copy=pb.BlockPairs(sources=new, targets=last)),
        *decodes([4, 3, 0], 2),
    )
    assert [len(ran.tokens[id_]) for id_ in range(5)] == [6, 1, 2, 4, 3]
    for id_, each in enumerate([other, prompt, intruder, prompt, prompt]):
        served.reference.assert_greedy(each, ran.tokens[id_])


def test_a_prompt_is_mixed_in_while_rows_change_places_and_sit_out(served, stream):
    prompts = [served.prompt(length) for length in (4, 6, 21)]
    added = list(map(sequence, range(3), prompts, served.tables(16, 16, 32)))
    ran = pipeline(
        stream,
        prefill(*added[:2]),
        pb.Step(new_sequences=added[2:], sequence_ids=[1, 2, 0], token_counts=[1, 10, 1]),
        pb.Step(sequence_ids=[2, 0], token_counts=[10, 1]),
        pb.Step(sequence_ids=[0, 1, 2]),  # the prompt's last token, which the host knows
        pb.Step(dummy=True),
        pb.Step(sequence_ids=[2, 1]),
        pb.Step(sequence_ids=[0, 2, 1], iterations=3),
        pb.Step(sequence_ids=[1]),
    )
    assert [len(ran.tokens[id_]) for id_ in range(3)] == [7, 8, 5]
    for id_, prompt in enumerate(prompts):
        served.reference.assert_greedy(prompt, ran.tokens[id_])
