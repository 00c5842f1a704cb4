import math

import grpc
import pytest

from stepring import StepringError
from stepring.v1 import executor_pb2 as pb
from tests.daemon import prefill, tokens_by_row
from tests.reference import Reference

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return Reference(tiny_llama).greedy(PROMPT, 3)


@pytest.fixture
def stream(daemon):
    with daemon.client.open() as stream:
        yield stream


def sequence(id_, **fields):
    return pb.NewSequence(id=id_, **{"token_ids": PROMPT, "block_ids": [id_]} | fields)


def assert_refuses_7(result, field):
    [error] = result.refused
    assert (error.code, error.sequence_id, error.field) == (pb.CODE_INVALID_ARGUMENT, 7, field)
    assert error.message.startswith(f"sequence 7: {field}: ")


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("block_ids", {"block_ids": [64]}),
        ("block_ids", {"block_ids": [2**32 - 1]}),
        ("block_ids", {"block_ids": []}),
        ("block_ids", {"block_ids": [2, 2]}),
        ("block_ids", {"token_ids": [1] * 17}),
        ("token_ids", {"token_ids": [1, 512]}),
        ("token_ids", {"token_ids": []}),
        ("token_ids", {"token_ids": [1] * 512, "block_ids": range(8, 40)}),
        ("prompt_length", {"prompt_length": 4}),
        ("computed_tokens", {"computed_tokens": 3}),
        ("sampling.max_tokens", {"prompt_length": 1, "sampling": {"max_tokens": 2}}),
        ("sampling.logprobs", {"sampling": {"logprobs": 21}}),
        ("sampling.stop_token_ids", {"sampling": {"stop_token_ids": [512]}}),
        ("sampling.top_p", {"sampling": {"top_p": 1.5}}),
        *(
            (f"sampling.{option.name}", {"sampling": {option.name: value}})
            for option in pb.Sampling.DESCRIPTOR.fields
            if option.type == option.TYPE_FLOAT
            for value in (math.nan, math.inf, -3)
        ),
    ],
)
def test_a_bad_sequence_is_refused_alone_and_its_queued_rows_are_skipped(
    stream, expected, field, fields
):
    stream.send(prefill(sequence(7, **fields), sequence(1)))
    stream.send(pb.Step(sequence_ids=[7, 1]))
    first, second = stream.receive().result, stream.receive().result
    assert_refuses_7(first, field)
    assert (first.skipped_ids, second.skipped_ids) == ([], [7])
    assert [tokens_by_row(first), tokens_by_row(second)] == [[[], [each]] for each in expected[:2]]

    stream.run(pb.Cleanup(sequence_ids=[7, 99]))
    assert stream.run(prefill(sequence(7))).token_ids == expected[:1]


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("token_counts", {"token_counts": [2, 1]}),
        ("token_counts", {"token_counts": [0, 1]}),
        ("token_counts", {"token_counts": [10**9, 1]}),
        ("new_block_ids", {"new_block_counts": [1, 0], "new_block_ids": [64]}),
        ("new_block_ids", {"new_block_counts": [1, 0], "new_block_ids": [7]}),
        ("sequence_ids", {"sequence_ids": [7, 7, 1]}),
        ("id", {"new_sequences": [sequence(7)]}),
    ],
)
def test_a_bad_row_is_refused_alone(stream, expected, field, fields):
    stream.run(prefill(sequence(7), sequence(1)))
    result = stream.run(pb.Step(**{"sequence_ids": [7, 1]} | fields))
    assert_refuses_7(result, field)
    assert result.token_ids == expected[1:2]


def test_an_unknown_sequence_is_refused(stream):
    assert_refuses_7(stream.run(pb.Step(sequence_ids=[7])), "sequence_ids")


def test_the_table_must_cover_every_iteration_but_not_the_last_token(stream):
    fitting = sequence(1, sampling={"max_tokens": 14})
    result = stream.run(prefill(sequence(7), fitting, iterations=20))
    assert_refuses_7(result, "block_ids")
    assert result.token_counts == [0, 14]


def test_a_sequence_stops_at_the_models_limit(stream):
    result = stream.run(
        prefill(sequence(1, token_ids=[1] * 510, block_ids=range(32)), iterations=9)
    )
    assert result.token_counts == [2]
    assert result.stopped[0].reason == pb.FINISH_REASON_LENGTH


INVALID, EXHAUSTED = pb.CODE_INVALID_ARGUMENT, pb.CODE_RESOURCE_EXHAUSTED
LONG = [sequence(id_, token_ids=[1] * 500, block_ids=range(8, 40)) for id_ in range(10, 15)]


@pytest.mark.parametrize(
    ("code", "field", "step"),
    [
        (INVALID, "token_counts", pb.Step(token_counts=[1, 1])),
        (INVALID, "new_block_ids", pb.Step(new_block_counts=[2], new_block_ids=[3])),
        (INVALID, "dummy", pb.Step(dummy=True)),
        (INVALID, "copy", pb.Step(copy={"sources": [3]})),
        (INVALID, "copy.targets", pb.Step(copy={"sources": [3, 4], "targets": [1, 3]})),
        (INVALID, "swap_out.targets", pb.Step(swap_out={"sources": [3], "targets": [10**6]})),
        (INVALID, "swap_in.targets", pb.Step(swap_in={"sources": [0, 1], "targets": [1, 1]})),
        (EXHAUSTED, "iterations", pb.Step(iterations=65)),
        (EXHAUSTED, "sequence_ids", pb.Step(sequence_ids=range(10, 18))),
        (EXHAUSTED, "token_counts", prefill(*LONG, copy={"sources": [3], "targets": [1]})),
    ],
)
def test_a_bad_step_moves_nothing_and_refuses_only_the_sequences_it_names(
    stream, expected, code, field, step
):
    stream.run(prefill(sequence(7), sequence(1)))
    step.sequence_ids.append(7)
    step.token_counts.extend([1] * bool(step.token_counts))
    stream.send(step)
    stream.send(pb.Step(sequence_ids=[7, 1]))
    error, behind = stream.receive().error, stream.receive().result
    assert (error.code, error.field) == (code, field)
    assert (behind.skipped_ids, behind.token_ids) == ([7], expected[1:2])


def test_a_request_of_another_epoch_is_refused(daemon):
    with daemon.client.open() as stream:
        old = pb.Epoch.FromString(stream.epoch.SerializeToString())
    with daemon.client.open() as stream:
        assert stream.epoch.number == old.number + 1
        for stale in (old, pb.Epoch(boot_id=old.boot_id ^ 1, number=old.number + 1)):
            stream.epoch.CopyFrom(stale)
            with pytest.raises(StepringError) as refusal:
                stream.run(prefill(sequence(1)))
            assert refusal.value.code == grpc.StatusCode.ABORTED
        assert stream.run(prefill(sequence(1))).token_counts == [1]


def test_live_sequences_are_bounded(daemon, stream):
    limit = daemon.client.info().limits.max_live_sequences
    for start in range(0, limit, 8):
        stream.send(pb.Step(new_sequences=[{"id": start + i, "token_ids": [1]} for i in range(8)]))
        while stream.in_flight > (100 if start + 8 < limit else 0):
            assert not stream.receive().result.refused
    one_more = pb.Step(new_sequences=[{"id": limit, "token_ids": [1]}])
    assert stream.run(one_more).refused[0].code == EXHAUSTED
    stream.run(pb.Cleanup(sequence_ids=[0]))
    assert not stream.run(one_more).refused
