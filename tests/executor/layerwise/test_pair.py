"""Edge tp 1 with cloud tp 2, through a tap."""

import os
import random
import signal
from contextlib import contextmanager

import grpc
import psutil
import pytest
from google.protobuf.descriptor import FieldDescriptor

from stepring import StepringError
from stepring.v1 import executor_pb2 as pb
from stepring.v1.layerwise_pb2 import EdgeMessage
from stepring.v1.lora_pb2 import LORA_OUTCOME_DISABLED
from tests.daemon import generate, prefill, tokens_by_row, wait_for
from tests.executor.cluster.support import assert_gives_reference_tokens
from tests.executor.layerwise.support import LOWEST_TOKEN, assert_recorded_no_tokens, prompts_of


def sequence(id_, tokens, blocks, computed=0):
    return pb.NewSequence(id=id_, token_ids=tokens, block_ids=blocks, computed_tokens=computed)


@contextmanager
def answers_held(tap):
    """Gives a function that counts the passes that the cloud has got since."""
    before = len(tap.passes)
    tap.answers.clear()
    try:
        yield lambda: len(tap.passes) - before
    finally:
        tap.answers.set()


def results(stream, count):
    return [stream.receive().result for _ in range(count)]


def test_the_tokens_are_one_instances_and_the_cloud_gets_none(pair, reference):
    prompts = prompts_of(1, 37, 5, 20, 9)
    outputs = generate(pair.edge, prompts, 12, max_step_tokens=24)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output) == 12
        reference.assert_greedy(prompt, output)
    assert_recorded_no_tokens(pair.tap, prompts + outputs)


def test_messages_to_the_cloud_have_no_field_for_tokens_or_text():
    def leaves(descriptor):
        for field in descriptor.fields:
            yield from leaves(field.message_type) if field.message_type else [field]

    fields = {field.name: field.type for field in leaves(EdgeMessage.DESCRIPTOR)}
    assert fields.pop("hidden") == FieldDescriptor.TYPE_BYTES
    blocks = "device_blocks", "block_ids", "sources", "targets"
    names = "dp_group", "computed", "lengths", *blocks
    assert fields == dict.fromkeys(names, FieldDescriptor.TYPE_UINT32)


def test_each_side_holds_only_its_layers(pair):
    edge, cloud = pair.edge.client.info(), pair.cloud.client.info()
    assert (edge.role, edge.kv.layout.layers, edge.parallel.tp) == (pb.ROLE_EDGE, 3, 1)
    assert (cloud.role, cloud.kv.layout.layers, cloud.parallel.tp) == (pb.ROLE_CLOUD, 2, 2)
    assert pair.edge.logged("loaded 3 of 3 layers")
    assert pair.cloud.logged("loaded 2 of 2 layers")
    assert edge.kv.device_blocks == cloud.kv.device_blocks == 48
    for daemon, role_type in (pair.edge, "master"), (pair.cloud, "slave"):
        flags = f"--layerwise_disaggregated true --layerwise_disaggregated_role_type {role_type}"
        assert flags in " ".join(psutil.Process(daemon.worker_pids[0]).cmdline())


def test_a_cloud_takes_no_scheduler(pair):
    with (
        pytest.raises(StepringError, match="only from its edge") as error,
        pair.cloud.client.open(),
    ):
        pass
    assert error.value.code == grpc.StatusCode.FAILED_PRECONDITION


def test_independent_steps_overlap_up_to_the_limit(pair, reference):
    prompts = prompts_of(5, 6, 7, 8)
    assert pair.edge.client.info().limits.overlapping_steps == 3
    with pair.edge.client.open() as stream:
        with answers_held(pair.tap) as passes:
            for id_, prompt in enumerate(prompts):
                stream.send(prefill(sequence(id_, prompt, [id_])))
            wait_for(lambda: passes() >= 3)
            wait_for(lambda: pair.edge.client.status().groups[0].requests_in_flight == 4)
            pair.edge.client.probe()  # it comes behind the fourth step
            assert passes() == 3
        for prompt, result in zip(prompts, results(stream, 4), strict=True):
            reference.assert_greedy(prompt, result.token_ids)


def test_swaps_and_copies_reach_both_sides_behind_unfinished_steps(pair, reference):
    kept, other = prompts_of(20, 21)
    out = pb.BlockPairs(sources=[0, 1], targets=[3, 2])
    back = pb.BlockPairs(sources=[3, 2], targets=[4, 5])
    copy = pb.BlockPairs(sources=[4, 5], targets=[7, 6])
    steps = [
        prefill(sequence(1, kept, [0, 1])),
        pb.Step(swap_out=out),
        prefill(sequence(2, other, [0, 1])),
        pb.Step(swap_in=back),
        prefill(sequence(3, kept, [7, 6], computed=19), copy=copy, iterations=6),
    ]
    with pair.edge.client.open() as stream:
        with answers_held(pair.tap):
            for step in steps:
                stream.send(step)
            wait_for(lambda: pair.edge.client.status().groups[0].requests_in_flight == 5)
        assert list(results(stream, 5)[-1].token_ids) == reference.greedy(kept, 6)


@pytest.mark.parametrize("reuses", [False, True])
def test_a_step_waits_for_blocks_that_later_iterations_use(pair, reference, reuses):
    """The second step reads a block that the first will fill, or overwrites one that it reads."""
    prompt, other = prompts_of(12, 14)
    whole = prompt + reference.greedy(prompt, 8)
    tokens, computed = (other, 0) if reuses else (whole, 16)
    with pair.edge.client.open() as stream:
        stream.send(prefill(sequence(0, prompts_of(30)[0], [8, 9])))  # so that 8 holds other KV
        stream.receive()
        with answers_held(pair.tap):
            stream.send(prefill(sequence(1, prompt, [8, 9]), iterations=8))
            stream.send(prefill(sequence(2, tokens, [8, 10], computed), iterations=4))
            wait_for(lambda: pair.edge.client.status().groups[0].requests_in_flight == 2)
        first, second = results(stream, 2)
    assert prompt + list(first.token_ids) == whole
    assert list(second.token_ids) == reference.greedy(tokens, 4)


def test_a_step_waits_for_the_prefix_that_an_unfinished_one_writes(pair, reference):
    (prompt,) = prompts_of(20)
    with pair.edge.client.open() as stream:
        with answers_held(pair.tap):
            stream.send(prefill(sequence(1, prompt, [0, 1])))
            stream.send(prefill(sequence(2, prompt, [0, 2], 16), sequence(3, prompt, [3, 4], 16)))
            wait_for(lambda: pair.edge.client.status().groups[0].requests_in_flight == 2)
        _, second = results(stream, 2)
    assert [each.sequence_id for each in second.refused] == [3]
    assert list(second.token_ids) == reference.greedy(prompt, 1)


def test_any_mix_of_pipelined_rows_gives_the_reference_tokens(pair, reference):
    numbers, prompts = random.Random(0), prompts_of(3, 9, 4, 6, 11, 5)
    steps = [
        prefill(sequence(id_, p, range(4 * id_, 4 * id_ + 4))) for id_, p in enumerate(prompts)
    ]
    for _ in range(24):
        ids = numbers.sample(range(6), numbers.randint(1, 2))
        steps.append(pb.Step(sequence_ids=ids, iterations=numbers.randint(1, 3)))
    steps.insert(9, pb.Step(dummy=True))
    outputs = [[] for _ in prompts]
    with pair.edge.client.open() as stream:
        for step in steps:
            stream.send(step)
        for step, result in zip(steps, results(stream, len(steps)), strict=True):
            for id_, tokens in zip(step.sequence_ids, tokens_by_row(result), strict=True):
                assert len(tokens) == (step.iterations or 1)
                outputs[id_] += tokens
    for prompt, output in zip(prompts, outputs, strict=True):
        reference.assert_greedy(prompt, output)


def test_a_scheduler_that_leaves_with_steps_at_the_cloud_spoils_nothing(pair, reference):
    incidents = len(pair.edge.client.status().incidents)
    with answers_held(pair.tap) as passes:
        with pair.edge.client.open() as stream:
            stream.send(prefill(sequence(0, prompts_of(9)[0], [0, 1]), iterations=3))
            stream.send(pb.Step(sequence_ids=[0]))
            wait_for(passes)
        wait_for(lambda: not pair.edge.client.status().groups[0].scheduler)
    assert_gives_reference_tokens(pair.edge, reference)
    assert len(pair.edge.client.status().incidents) == incidents


@pytest.mark.parametrize("side", ["cloud", "edge"])
def test_a_dead_worker_is_recovered_with_the_same_tokens(pair, reference, side):
    prompts, before = prompts_of(7, 30, 12), pair.edge.client.status().incidents
    edge_pids, victim = pair.edge.worker_pids, getattr(pair, side).worker_pids[-1]
    outputs = generate(pair.edge, prompts, 60, lambda: os.kill(victim, signal.SIGKILL))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output) == 60
        reference.assert_greedy(prompt, output)
    cause = pair.edge.wait_recovered(len(before) + 1).cause
    assert f"(pid {victim}) was killed by SIGKILL" in cause
    assert ("the cloud at" in cause) == (pair.edge.worker_pids == edge_pids) == (side == "cloud")


def test_recovery_commands_work_on_either_side(pair, reference):
    for daemon in pair.cloud, pair.edge:
        assert daemon.cli("recover", "pause").returncode == 0
        wait_for(lambda: pair.edge.client.status().state != pb.STATE_READY)
        assert daemon.cli("recover", "resume").returncode == 0
        pair.edge.wait_ready()
    assert_gives_reference_tokens(pair.edge, reference)


def test_lora_is_refused_by_name(pair):
    for role in ("edge", "cloud"):
        result = getattr(pair, role).client.load_lora("a", "/adapter")
        assert result.outcome == LORA_OUTCOME_DISABLED
        assert result.message == f"--role {role} does not support LoRA"
    new = pb.NewSequence(token_ids=[LOWEST_TOKEN], block_ids=[0], adapter=pb.Adapter(name="a"))
    with pair.edge.client.open() as stream:
        assert stream.run(prefill(new)).refused[0].field == "adapter"


def test_the_scheduler_preempts_by_swap_through_both_sides(pair, reference):
    prompts, before = prompts_of(*[46] * 12), len(pair.tap.passes)
    for prompt, output in zip(prompts, generate(pair.edge, prompts, 30, iterations=3), strict=True):
        assert len(output) == 30
        reference.assert_greedy(prompt, output)
    assert any(each.swap_in.sources for each in pair.tap.passes[before:])
