"""Leases and pulls through the bare contract, and what the reference scheduler makes of faults."""

import asyncio
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import grpc
import psutil
import pytest

from stepring import Sampling, StepringError
from stepring.v1 import executor_pb2 as pb
from stepring.v1 import transfer_pb2
from stepring.v1.transfer_pb2 import PullItem
from tests.daemon import free_address, freeze, wait_for
from tests.daemon import prefill as prefill_step
from tests.executor.recovery.support import kill, reclaim
from tests.executor.transfer.support import (
    PROMPTS,
    assert_same_tokens,
    blocks_in_use,
    complete,
    run_all,
    schedulers,
    until,
)
from tests.workers.kept.support import changed, retrain

PROMPT, OTHER = PROMPTS[2], list(range(100, 133))  # three blocks each
BLOCKS = [5, 3, 9]


@pytest.fixture(scope="module")
def running(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    bad = {
        "backend": "tests.executor.transfer.double:BadNetworkBackend",
        "env": {"NETWORK_FAULTS": folder},
    }
    decode = {"role": "decode", "tp": 2, "kv_pull_timeout": 3, "step_timeout": 5, "fault_grace": 2}
    decode["freeze_timeout"] = 60  # so that the pull's own deadline comes first
    sides = bad | {"role": "prefill", "weights_dir": folder}, bad | decode, {"role": "prefill"}
    with run_all(model, *sides) as daemons:
        yield *daemons, folder


class Pair:
    def __init__(self, prefill, decode, other_prefill, faults):
        self.prefill, self.decode, self.other_prefill = prefill, decode, other_prefill
        self.faults = faults

    @contextmanager
    def fault(self, name):
        (self.faults / name).touch()
        try:
            yield
        finally:
            for each in ("stalled", "read", name):
                (self.faults / each).unlink(missing_ok=True)

    def has(self, name):
        return (self.faults / name).exists()

    @contextmanager
    def streams(self):
        with self.prefill.client.open() as self.source, self.decode.client.open() as self.target:
            yield

    def export(self, prompt=PROMPT, blocks=BLOCKS, **fields):
        """Gives the handle, and the first token."""
        new = pb.NewSequence(id=1, token_ids=prompt, block_ids=blocks)
        self.source.send(prefill_step(new))
        self.source.send(pb.Export(id=7, tokens=len(prompt), block_ids=blocks, **fields))
        self.source.send(pb.Cleanup(sequence_ids=[1]))
        step, export, _ = (self.source.receive() for _ in range(3))
        return export.handle, step.result.token_ids[0]

    def item(self, handle, **fields):
        usual = {"peer": self.prefill.address, "end_token": len(PROMPT), "block_ids": [0, 1, 2]}
        return PullItem(handle=handle, **usual | fields)

    def pull(self, handle, **fields):
        return self.decode.client.pull(self.target.epoch, [self.item(handle, **fields)])[0].error

    def next_event(self):
        with closing(self.prefill.client.lease_events(self.source.epoch, timeout=30)) as events:
            return next(events)

    def decode_on(self, token_ids, computed):
        """Three more tokens, from the KV in the blocks that `item` names."""
        new = pb.NewSequence(
            id=2, token_ids=token_ids, computed_tokens=computed, block_ids=[0, 1, 2]
        )
        tokens = list(self.target.run(prefill_step(new, iterations=3)).token_ids)
        self.target.run(pb.Cleanup(sequence_ids=[2]))
        return tokens


@pytest.fixture
def pair(running):
    pair = Pair(*running)
    for daemon in running[:-1]:
        daemon.wait_ready()
    pair.decode.client.link(pair.prefill.address)
    pair.decode.client.wait_linked(pair.prefill.address, 60)
    return pair


@pytest.fixture
def bare(pair):
    with pair.streams():
        yield pair


def test_exported_blocks_can_be_read_but_not_written_until_they_are_pulled(bare, reference):
    handle, token = bare.export()
    sharing = pb.NewSequence(id=3, token_ids=PROMPT, computed_tokens=32, block_ids=[5, 3, 0])
    writing = pb.NewSequence(id=4, token_ids=PROMPT, computed_tokens=32, block_ids=[5, 3, 9])
    result = bare.source.run(prefill_step(sharing, writing))
    assert list(result.token_ids) == [token]
    assert [(e.sequence_id, e.code) for e in result.refused] == [(4, pb.CODE_FAILED_PRECONDITION)]
    with pytest.raises(StepringError, match=r"copy\.targets: block 3 is exported"):
        bare.source.run(pb.Step(copy={"sources": [0], "targets": [3]}))

    assert not bare.pull(handle).code
    assert bare.next_event() == transfer_pb2.LeaseEvent(id=7, handle=handle, end="LEASE_END_PULLED")
    bare.source.run(pb.Step(copy={"sources": [0], "targets": [3]}))
    reference.assert_greedy(PROMPT, [token, *bare.decode_on([*PROMPT, token], len(PROMPT))])
    assert "its lease has ended: pulled" in bare.pull(handle).message


@pytest.mark.parametrize("end", ["released", "expired"])
def test_a_pull_of_blocks_that_were_freed_and_reused_is_refused(bare, end):
    handle, _ = bare.export(seconds=0.05 * (end == "expired"))
    if end == "released":
        bare.prefill.client.release([handle, "no such handle"])
    assert bare.next_event().end == transfer_pb2.LeaseEnd.Value(f"LEASE_END_{end.upper()}")
    assert bare.export(OTHER)[0]
    error = bare.pull(handle)
    assert (error.code, error.message.endswith(end)) == (pb.CODE_NOT_FOUND, True)


def test_blocks_that_are_reused_in_the_middle_of_a_pull_never_arrive(bare):
    handle, _ = bare.export()
    with ThreadPoolExecutor() as threads:
        with bare.fault("stall"):
            pulled = threads.submit(bare.pull, handle)
            wait_for(lambda: bare.has("stalled"))
            bare.prefill.client.release([handle])
            bare.next_event()
            assert bare.export(OTHER)[0]
        assert "its lease ended during the pull" in pulled.result().message


@pytest.mark.parametrize("cause", ["timeout", "clear-transfers", "new epoch"])
def test_data_that_comes_after_its_pull_has_ended_is_not_written(bare, reference, cause):
    handle, _ = bare.export()
    with ThreadPoolExecutor() as threads, bare.fault("stall"):
        pulled = threads.submit(bare.pull, handle)
        wait_for(lambda: bare.has("stalled"))
        assert bare.target.run(pb.Step(dummy=True)).run_ns, "steps go on meanwhile"
        intruder = prefill_step(pb.NewSequence(token_ids=[1], block_ids=[2]))
        assert "a pull is writing block 2" in bare.target.run(intruder).refused[0].message
        if cause == "clear-transfers":
            bare.decode.client.recover(pb.RECOVERY_COMMAND_CLEAR_TRANSFERS)
        elif cause == "new epoch":
            bare.target._close()
        code = pb.CODE_DEADLINE_EXCEEDED if cause == "timeout" else pb.CODE_ABORTED
        assert pulled.result().code == code
        bare.target._close()
        with bare.decode.client.open() as bare.target:
            first = bare.decode_on(OTHER, 0)  # the blocks have a new owner
            (bare.faults / "stall").unlink()
            wait_for(lambda: bare.has("read"))
            assert not bare.pull(handle, block_ids=[10, 11, 12]).code  # it comes behind that data
            reference.assert_greedy(OTHER, [first[0], *bare.decode_on(OTHER + first[:1], 33)])


def test_only_kv_of_this_epoch_is_exported(pair):
    with pair.streams():
        assert pair.export()[0]
        with pytest.raises(StepringError, match=r"export: tokens: .* only 33 have been written"):
            pair.source.run(pb.Export(tokens=34, block_ids=BLOCKS))
        assert pair.prefill.client.status().groups[0].leases == 1
    with pair.streams(), pytest.raises(StepringError, match="only 0 have been written") as refusal:
        pair.source.run(pb.Export(tokens=33, block_ids=BLOCKS))
    assert refusal.value.code == grpc.StatusCode.FAILED_PRECONDITION


@pytest.mark.parametrize("fault", ["damage", "a stale handle", "none"])
def test_all_ranks_can_read_just_what_a_pull_has_brought(bare, fault):
    bare.decode_on(OTHER, 0)
    handle, _ = bare.export()
    with bare.fault(fault):
        assert bool(bare.pull(handle[fault == "a stale handle" :]).code) == (fault != "none")
    claims = [
        pb.NewSequence(id=n, token_ids=[1] * 35, computed_tokens=n, block_ids=[0, 1, 2])
        for n in (1, 33, 34)
    ]
    refused = bare.target.run(pb.Step(new_sequences=claims, sequence_ids=[33])).refused
    assert [each.sequence_id for each in refused] == ([34] if fault == "none" else [1, 33, 34])


def test_a_damaged_chunk_is_detected_and_the_lease_still_holds(bare):
    handle, _ = bare.export()
    with bare.fault("damage"):
        assert bare.pull(handle).code == pb.CODE_DATA_LOSS
    assert not bare.pull(handle).code


def test_each_item_of_a_pull_has_its_own_result(bare):
    handle, _ = bare.export(adapter_digest="abc")
    good = {"adapter_digest": "abc"}
    cases = [
        (bare.item(handle), pb.CODE_FAILED_PRECONDITION, "adapter weights abc, not with none"),
        (bare.item("ff", **good), pb.CODE_NOT_FOUND, "stale"),
        (bare.item(handle, peer="unix:/nowhere"), pb.CODE_FAILED_PRECONDITION, "no link"),
        (bare.item(handle, block_ids=[0, 1]), pb.CODE_INVALID_ARGUMENT, "take 3 blocks"),
        (bare.item(handle, block_ids=[0, 1, 64]), pb.CODE_INVALID_ARGUMENT, "out of range"),
        (bare.item(handle, start_token=3), pb.CODE_INVALID_ARGUMENT, "start_token"),
        (bare.item(handle, end_token=34, **good), pb.CODE_INVALID_ARGUMENT, "the 33 exported"),
        (bare.item(bare.export(blocks=[20, 21, 22])[0]), pb.CODE_UNSPECIFIED, ""),
    ]
    before = bare.decode.client.status().kv_transfer
    results = bare.decode.client.pull(bare.target.epoch, [item for item, *_ in cases])
    for (_, code, text), result in zip(cases, results, strict=True):
        assert result.error.code == code
        assert text in result.error.message
    after = bare.decode.client.status().kv_transfer
    assert (after.pulls_ok - before.pulls_ok, after.pulls_failed - before.pulls_failed) == (1, 7)
    # 33 tokens of 2 layers, keys and values, and 3 heads of 32 floats.
    assert after.bytes - before.bytes == results[-1].bytes == 33 * 2 * 2 * 3 * 32 * 4


@pytest.mark.parametrize(
    "fields", [{"tokens": 0}, {"tokens": 17}, {"block_ids": [64]}, {"seconds": float("nan")}]
)
def test_a_bad_export_is_refused_and_the_epoch_stays(bare, fields):
    epoch = bare.source.epoch.number
    with pytest.raises(StepringError) as refusal:
        bare.source.run(pb.Export(**{"tokens": 3, "block_ids": [0]} | fields))
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert bare.source.epoch.number == epoch


def test_a_role_is_kept_until_the_instance_is_drained_and_limits_what_it_does(bare):
    with pytest.raises(StepringError, match="not drained: DP group 0 is held by"):
        bare.decode.client.set_role(pb.ROLE_STANDARD)
    with pytest.raises(StepringError, match="only a prefill instance can export"):
        bare.target.run(pb.Export(tokens=3, block_ids=[0]))
    with pytest.raises(StepringError, match="only a decode instance can link"):
        bare.prefill.client.link(bare.decode.address)


def test_a_pull_that_has_begun_outlives_its_link(bare):
    handle, _ = bare.export()
    worker = psutil.Process(bare.decode.worker_pids[0])
    with ThreadPoolExecutor() as threads:
        worker.suspend()
        try:
            pulled = threads.submit(bare.pull, handle)
            wait_for(lambda: bare.decode.client.status().groups[0].requests_in_flight)
            bare.decode.client.unlink(bare.prefill.address)
            assert not bare.decode.client.links()
        finally:
            worker.resume()
        assert not pulled.result().code


@pytest.mark.parametrize("is_silent", [False, True])
def test_generate_computes_the_prompt_itself_if_prefill_is_down(pair, is_silent):
    host, _, port = (peer := free_address()).partition(":")
    with socket.create_server((host, int(port))) if is_silent else nullcontext():
        done = pair.decode.cli("generate", "--prefill", peer, "hi", "--json")
    assert done.returncode == 0
    assert "computing the prompts on the decode side" in done.stderr
    assert peer not in [link.peer for link in pair.decode.client.links()]


def test_a_peers_socket_is_found_from_the_commands_own_folder(pair):
    path = Path(pair.prefill.address.removeprefix("unix:"))
    done = pair.decode.cli("link", "add", f"unix:{path.name}", "--wait", 60, cwd=path.parent)
    assert done.returncode == 0, done.stderr


def test_handles_end_with_their_epoch(pair):
    with pair.streams():
        handle, _ = pair.export()
    with pytest.raises(StepringError, match="the epoch is over"):
        pair.next_event()
    with pair.streams():
        assert pair.export(OTHER)[0], "its blocks are free again"
        assert "in an epoch that is over" in pair.pull(handle).message


def test_pulled_kv_outlives_a_fault_once_the_ranks_have_heard_of_it(bare, reference):
    handle, token = bare.export()
    assert not bare.pull(handle).code
    bare.target.run(prefill_step(pb.NewSequence(id=9, token_ids=OTHER, block_ids=[3, 4, 5])))
    assert not bare.pull(bare.export()[0], block_ids=[3, 4, 6]).code
    kill(bare.decode, 1)
    assert reclaim(bare.target).device_tokens[:7] == [16, 16, 1, 0, 0, 1, 0]
    reference.assert_greedy(PROMPT, [token, *bare.decode_on([*PROMPT, token], len(PROMPT))])


def test_no_kv_of_other_weights_is_pulled_after_an_update(pair, model):
    pair.prefill.client.update_weights(changed(model, pair.faults / "new", retrain))
    try:
        with pair.streams():
            assert "the weights' hash is" in pair.pull(pair.export()[0]).message
    finally:
        pair.prefill.client.update_weights(shutil.copytree(model, pair.faults / "old"))
    with pair.streams():
        assert not pair.pull(pair.export()[0]).code


def test_a_frozen_rank_holds_back_the_answer_until_its_epoch_has_ended(bare):
    handle, _ = bare.export()
    assert not bare.pull(bare.export(blocks=[20, 21, 22])[0]).code
    freeze(bare.decode.worker_pids[1])
    assert "rank 1 did not answer" in bare.pull(handle).message
    assert bare.decode.client.status().groups[0].epoch.number > bare.target.epoch.number
    assert "a KV pull" in bare.decode.wait_recovered().ranks[1].last_step


@pytest.mark.parametrize("when", ["prefilling", "handed over", "pulling", "decoding"])
def test_an_aborted_request_leaks_no_block_on_either_side(pair, when):
    async def run():
        async with schedulers(pair.prefill, pair.decode) as (first, second):
            with pair.fault("stall" if when == "pulling" else "nothing"):
                if when == "handed over":
                    first.release(await first.prefill(PROMPTS[3]))
                else:
                    job = asyncio.create_task(complete(second, PROMPTS[3], count=99, prefill=first))
                    moments = {
                        "prefilling": lambda: first.counters.steps,
                        "pulling": lambda: pair.has("stalled"),
                        "decoding": lambda: second.counters.steps,
                    }
                    await until(moments[when])
                    assert job.cancel()
                    await asyncio.wait([job])
                if when == "pulling":
                    assert blocks_in_use(second), "a rank may still write to them"
            await until(lambda: not blocks_in_use(first, second))
            await until(lambda: not pair.prefill.client.status().groups[0].leases)
            assert first.load == second.load == 0

    asyncio.run(run())


def test_a_failed_pull_is_recomputed_counted_and_logged(pair, reference, caplog):
    async def run():
        async with schedulers(pair.prefill, pair.other_prefill, pair.decode) as (bad, good, second):
            with pair.fault("damage"):
                outputs = await asyncio.gather(
                    complete(second, PROMPT, prefill=bad), complete(second, OTHER, prefill=good)
                )
            assert (second.counters.pulls, second.counters.pull_fallbacks) == (1, 1)
            await until(lambda: not blocks_in_use(bad, good, second))
            return outputs

    # A first contact starts the peer's server, which is not to count against the pull's 3 s.
    pair.decode.client.link(pair.other_prefill.address)
    pair.decode.client.wait_linked(pair.other_prefill.address, 60)
    for prompt, output in zip((PROMPT, OTHER), asyncio.run(run()), strict=True):
        reference.assert_greedy(prompt, output)
    assert "recomputing a prompt on the decode side" in caplog.text
    assert "is damaged" in caplog.text


def test_only_what_the_prefix_cache_lacks_is_pulled(pair, reference):
    async def run():
        async with schedulers(pair.prefill, pair.decode) as (first, second):
            for _ in range(2):
                before = pair.decode.client.status().kv_transfer.bytes
                reference.assert_greedy(PROMPT, await complete(second, PROMPT, prefill=first))
            assert pair.decode.client.status().kv_transfer.bytes - before == 2 * 2 * 3 * 32 * 4
            assert second.cached_tokens(PROMPT) == 32
            assert len(await complete(second, OTHER, count=1, prefill=first)) == 1
            with pytest.raises(StepringError, match="made for another prompt"):
                await complete(second, OTHER, handover=await first.prefill(PROMPT))
            with pytest.raises(StepringError, match="other sampling options"):
                await complete(
                    second, OTHER, {"temperature": 1}, handover=await first.prefill(OTHER)
                )
            assert "--role prefill" in (await second.prefill(OTHER)).failure
            with pytest.raises(StepringError, match=r"sampling\.top_p"):
                await first.prefill(PROMPT, Sampling(top_p=2))

    asyncio.run(run())


def test_a_burst_that_is_larger_than_either_cache_waits_its_turn(pair, reference):
    prompts = [[n, *PROMPT] for n in range(100)]

    async def run():
        async with schedulers(pair.prefill, pair.decode) as (first, second):
            jobs = (complete(second, each, count=2, prefill=first) for each in prompts)
            outputs = await asyncio.gather(*jobs)
            assert (second.counters.pulls, second.counters.pull_fallbacks) == (100, 0)
            return outputs

    for prompt, output in list(zip(prompts, asyncio.run(run()), strict=True))[::9]:
        reference.assert_greedy(prompt, output)


def test_a_prefill_that_dies_costs_no_request_and_its_link_recovers(pair, reference):
    client = pair.decode.client

    def states():
        return {link.peer: link.state for link in client.links()}

    async def run():
        async with schedulers(pair.prefill, pair.other_prefill, pair.decode) as (
            first,
            other,
            second,
        ):
            old, older = await first.prefill(PROMPT), await first.prefill(OTHER)
            pair.prefill.kill()
            reference.assert_greedy(PROMPT, await complete(second, PROMPT, handover=old))
            reference.assert_greedy(PROMPT, await complete(second, PROMPT, prefill=first))
            reference.assert_greedy(PROMPT, await complete(second, PROMPT, prefill=other))
            assert (second.counters.pulls, second.counters.pull_fallbacks) == (1, 2)
            expected = {
                pair.prefill.address: pb.LINK_STATE_WAITING,
                pair.other_prefill.address: pb.LINK_STATE_LINKED,
            }
            await until(lambda: states() == expected)

            pair.prefill.start()
            await until(lambda: set(states().values()) == {pb.LINK_STATE_LINKED}, 300)
            await until(lambda: first.is_up)
            reference.assert_greedy(OTHER, await complete(second, OTHER, handover=older))
            assert pair.decode.logged("the handle is stale: it was made in an epoch that is over")
            assert second.counters.pull_fallbacks == 3

    asyncio.run(run())
    assert_same_tokens(pair.prefill, pair.decode, reference)
