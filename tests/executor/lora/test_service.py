"""Loads, unloads and their faults, on one daemon with tp 2."""

import asyncio
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import psutil
import pytest

from stepring import AsyncClient, Sampling, Scheduler, StepringError
from stepring.v1 import executor_pb2 as pb
from stepring.v1 import lora_pb2 as lora
from tests.daemon import cli, prefill, run_daemon, wait_for
from tests.executor.lora.doubles import BACKEND
from tests.executor.lora.support import (
    SMALL,
    assert_mixed_batch,
    load,
    new_sequence,
    unload_all,
    variant,
)


@pytest.fixture(scope="module")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("switches")


@pytest.fixture(scope="module")
def shared(model, switches):
    env = {"LORA_SWITCHES": str(switches)}
    with run_daemon(model, tp=2, max_loras=3, backend=BACKEND, env=env, **SMALL) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared):
    yield shared
    unload_all(shared)


def names(daemon):
    """Every call that tells of adapters must agree."""
    client = daemon.client
    listed = [(each.name, each.digest) for each in client.list_loras().adapters]
    for info in (client.info(), client.status().info):
        assert [(each.name, each.digest) for each in info.adapters] == listed
    return [name for name, _ in listed]


def refusal(daemon, name, digest=""):
    with daemon.client.open() as stream:
        result = stream.run(prefill(new_sequence(0, name, digest=digest), new_sequence(1, "")))
    (error,) = result.refused
    assert (error.sequence_id, error.field, result.token_counts) == (0, "adapter", [0, 1])
    return error.message


def kill_rank(daemon, rank):
    incidents = daemon.client.status().incidents
    os.kill(daemon.worker_pids[rank], signal.SIGKILL)
    wait_for(lambda: daemon.client.status().incidents[-1:] != incidents[-1:])
    daemon.wait_recovered()


@contextmanager
def slow_load(daemon, switches, name, folder, **options):
    """Rank 1 is reading the adapter for the length of the block."""
    (switches / "waiting").unlink(missing_ok=True)
    (switches / "slow").touch()
    with ThreadPoolExecutor() as pool:
        try:
            loading = pool.submit(daemon.client.load_lora, name, folder, **options)
            wait_for((switches / "waiting").exists)
            yield loading
        finally:
            (switches / "slow").unlink(missing_ok=True)


def test_a_mixed_batch_gives_pefts_tokens_with_uneven_heads(daemon, made, references):
    ranks = [load(daemon, name, each.folder).rank for name, each in made.items()]
    assert (names(daemon), ranks) == (list(made), [8, 16, 3])
    assert_mixed_batch(daemon, references)


def test_mindies_outcomes(daemon, made, tmp_path):
    def outcome(name, folder):
        return daemon.client.load_lora(name, folder).outcome

    folder = made["wide"].folder
    assert outcome("a", tmp_path / "nowhere") == lora.LORA_OUTCOME_BAD_PATH
    assert outcome("a", "relative") == outcome("a", "/a\0b") == lora.LORA_OUTCOME_BAD_PATH
    assert outcome("a", variant(folder, tmp_path, r=17)) == lora.LORA_OUTCOME_RANK_TOO_HIGH
    assert daemon.client.unload_lora("a").outcome == lora.LORA_OUTCOME_UNKNOWN_NAME
    assert outcome("a", folder) == lora.LORA_OUTCOME_DONE
    for taken in "a", daemon.client.info().model.name:
        assert outcome(taken, made["late"].folder) == lora.LORA_OUTCOME_DUPLICATE_NAME
    assert load(daemon, "../b", folder).digest == load(daemon, "数 学", folder).digest
    assert outcome("d", folder) == lora.LORA_OUTCOME_SLOTS_FULL
    assert daemon.client.unload_lora("../b").outcome == lora.LORA_OUTCOME_DONE
    assert outcome("d", folder) == lora.LORA_OUTCOME_DONE
    assert names(daemon) == ["a", "数 学", "d"]


@pytest.mark.parametrize("name", ["", " a", "a\nb", "a" * 201])
def test_a_name_must_be_short_and_printable(daemon, made, name):
    with pytest.raises(StepringError, match="printable") as caught:
        daemon.client.load_lora(name, made["wide"].folder)
    assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_a_damaged_adapter_fails_on_all_ranks_and_serving_goes_on(daemon, made, base, tmp_path):
    weights = variant(made["wide"].folder, tmp_path) / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with daemon.client.open() as stream:
        first = stream.run(prefill(sequence := new_sequence(0, "")))
        assert daemon.client.load_lora("a", tmp_path).outcome == lora.LORA_OUTCOME_DAMAGED
        rest = stream.run(pb.Step(sequence_ids=[0], iterations=4))
    base.assert_greedy(sequence.token_ids, [*first.token_ids, *rest.token_ids])
    assert names(daemon) == []
    assert "'a' is not loaded" in refusal(daemon, "a")


def test_a_digest_holds_a_sequence_to_those_weights(daemon, made):
    old = load(daemon, "a", made["wide"].folder).digest
    daemon.client.unload_lora("a")
    new = load(daemon, "a", made["late"].folder).digest
    assert "other weights" in refusal(daemon, "a", old)
    assert "not loaded" in refusal(daemon, "", new)
    assert_mixed_batch(daemon, {"a": made["late"].reference})


def test_unloading_one_in_use_takes_force_and_ends_only_its_sequences(daemon, made):
    load(daemon, "a", made["wide"].folder)
    load(daemon, "b", made["late"].folder)
    with daemon.client.open() as stream:
        sequences = [new_sequence(id, name) for id, name in enumerate("aba")]
        first = stream.run(prefill(*sequences))
        result = daemon.client.unload_lora("a")
        assert result.outcome == lora.LORA_OUTCOME_IN_USE
        assert "2 sequences" in result.message
        assert daemon.client.unload_lora("a", force=True).outcome == lora.LORA_OUTCOME_DONE
        # Its sequences must not go on with the name's next weights.
        load(daemon, "a", made["uneven"].folder)
        rest = stream.run(pb.Step(sequence_ids=[0, 1, 2], iterations=5))
        assert [(each.sequence_id, each.field) for each in rest.refused] == [
            (0, "adapter"),
            (2, "adapter"),
        ]
        assert "'a' was unloaded" in rest.refused[0].message
        output = [first.token_ids[1], *rest.token_ids]
        made["late"].reference.assert_greedy(sequences[1].token_ids, output)
        stream.run(pb.Cleanup(sequence_ids=[1]))
        assert daemon.client.unload_lora("b").outcome == lora.LORA_OUTCOME_DONE


def test_a_sequence_in_a_step_that_has_not_yet_run_counts_as_a_use(daemon, made):
    load(daemon, "a", made["wide"].folder)
    worker = psutil.Process(daemon.worker_pids[1])
    with daemon.client.open() as stream, ThreadPoolExecutor() as pool:
        worker.suspend()
        try:
            stream.send(pb.Step(dummy=True))
            stream.send(prefill(new_sequence(0, "a")))
            wait_for(lambda: daemon.client.status().groups[0].requests_in_flight >= 2)
            unloaded = pool.submit(daemon.client.unload_lora, "a")
        finally:
            worker.resume()
        assert unloaded.result().outcome == lora.LORA_OUTCOME_IN_USE


def test_ranks_agree_on_the_step_at_which_an_adapter_comes_and_goes(daemon, made):
    """If they did not, their batches would differ and a collective would fail."""

    def wait_for_more(items):
        seen = len(items)
        wait_for(lambda: len(items) > seen)

    def churn():
        for _ in range(4):
            load(daemon, "a", made["wide"].folder)
            wait_for_more(tokens)
            daemon.client.unload_lora("a", force=True)
            wait_for_more(refusals)

    tokens, refusals = [], []
    with daemon.client.open() as stream, ThreadPoolExecutor() as pool:
        churning = pool.submit(churn)
        while not churning.done():
            for _ in range(4):
                stream.send(prefill(new_sequence(0, "a"), new_sequence(1, "")))
                stream.send(pb.Cleanup(sequence_ids=[0, 1]))
            for response in [stream.receive() for _ in range(8)]:
                assert not response.HasField("error")
                tokens += response.result.token_ids[:-1]
                refusals += response.result.refused
        churning.result()
    assert set(tokens) == {*made["wide"].reference.greedy(new_sequence(0, "").token_ids, 1)}


def test_steps_and_unloads_go_on_during_a_load(daemon, made, base, switches):
    load(daemon, "b", made["late"].folder)
    with slow_load(daemon, switches, "a", made["wide"].folder) as loading:
        assert_mixed_batch(daemon, {"": base, "b": made["late"].reference})
        assert "not loaded" in refusal(daemon, "a")
        again = daemon.client.load_lora("a", made["wide"].folder)
        assert again.outcome == lora.LORA_OUTCOME_DUPLICATE_NAME
        assert daemon.client.unload_lora("b").outcome == lora.LORA_OUTCOME_DONE
        assert names(daemon) == []
    assert loading.result().outcome == lora.LORA_OUTCOME_DONE
    assert_mixed_batch(daemon, {"a": made["wide"].reference})


def test_a_load_ends_on_all_ranks_though_its_caller_has_left(daemon, made, switches):
    with slow_load(daemon, switches, "a", made["wide"].folder, timeout=1) as loading:
        assert loading.exception().code == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_for(lambda: daemon.client.info().adapters)
    assert_mixed_batch(daemon, {"a": made["wide"].reference})


def test_a_load_has_a_deadline(model, made, switches):
    settings = {"backend": BACKEND, "env": {"LORA_SWITCHES": str(switches)}, **SMALL}
    with run_daemon(model, tp=2, lora_timeout=2, **settings) as daemon:
        with slow_load(daemon, switches, "a", made["wide"].folder) as loading:
            result = loading.result()
        assert result.outcome == lora.LORA_OUTCOME_FAILED
        assert "did not answer in 2 s" in result.message
        assert result.message.endswith("raise --lora-timeout")
        assert "not loaded" in refusal(daemon, "a")


def test_a_worker_that_dies_during_a_load_leaves_it_on_none(daemon, made, switches):
    with slow_load(daemon, switches, "a", made["wide"].folder) as loading:
        kill_rank(daemon, 1)
    assert loading.exception().code == grpc.StatusCode.UNAVAILABLE
    assert names(daemon) == []
    assert "not loaded" in refusal(daemon, "a")


def test_a_rank_that_cannot_add_it_makes_the_others_drop_it(daemon, made, switches):
    (switches / "failing").touch()
    try:
        with pytest.raises(StepringError, match=r"rank 1: .*could not be filled"):
            daemon.client.load_lora("a", made["wide"].folder)
    finally:
        (switches / "failing").unlink()
    daemon.wait_ready()
    assert "not loaded" in refusal(daemon, "a")
    load(daemon, "a", made["late"].folder)
    assert_mixed_batch(daemon, {"a": made["late"].reference})


def test_a_new_worker_gets_the_adapters_without_their_files(daemon, made, tmp_path):
    for name, each in made.items():
        load(daemon, name, shutil.copytree(each.folder, tmp_path / name))
    variant(made["wide"].folder, tmp_path / "wide", lora_alpha=17)
    shutil.rmtree(tmp_path / "late")
    kill_rank(daemon, 1)

    assert names(daemon) == list(made)
    assert_mixed_batch(daemon, {name: each.reference for name, each in made.items()})


def test_a_pause_allows_forced_unloads_but_no_loads_and_needs_no_file(daemon, made, tmp_path):
    load(daemon, "a", shutil.copytree(made["wide"].folder, tmp_path / "a"))
    load(daemon, "b", made["late"].folder)
    shutil.rmtree(tmp_path / "a")
    daemon.client.recover(pb.RECOVERY_COMMAND_PAUSE)
    try:
        assert daemon.client.unload_lora("b").outcome == lora.LORA_OUTCOME_IN_USE
        assert daemon.client.unload_lora("b", force=True).outcome == lora.LORA_OUTCOME_DONE
        with pytest.raises(StepringError) as caught:
            daemon.client.load_lora("c", made["late"].folder)
        assert caught.value.code == grpc.StatusCode.UNAVAILABLE
    finally:
        daemon.client.recover(pb.RECOVERY_COMMAND_RESUME)
    assert_mixed_batch(daemon, {"a": made["wide"].reference})
    assert "not loaded" in refusal(daemon, "b")


def test_other_weights_under_one_name_get_no_prefix_hit(daemon, made, base):
    prompt = list(new_sequence(0, "", length=100).token_ids)

    async def run(scheduler, reference, name):
        """Gives the tokens that came from the prefix cache."""
        before = scheduler.counters.prefix_hit_tokens
        outputs = scheduler.generate(prompt, Sampling(max_tokens=6), ignore_eos=True, lora=name)
        reference.assert_greedy(prompt, [t async for each in outputs for t in each.token_ids])
        return scheduler.counters.prefix_hit_tokens - before

    async def main():
        async with AsyncClient(daemon.address) as client, Scheduler(client) as scheduler:
            hits = [await run(scheduler, base, None)]
            for kind in ("wide", "uneven"):
                await client.load_lora("a", made[kind].folder)
                hits += [await run(scheduler, made[kind].reference, "a") for _ in range(2)]
                assert (await client.unload_lora("a")).outcome == lora.LORA_OUTCOME_DONE
            assert not (await client.list_loras()).adapters
            with pytest.raises(StepringError, match="'a'"):
                await run(scheduler, base, "a")
        return hits

    assert asyncio.run(main()) == [0, 0, 96, 0, 96]


def test_the_command_line(daemon, made, tmp_path):
    def command(*arguments, **options):
        return cli("lora", *arguments, "--target", daemon.address, **options)

    folder = made["wide"].folder
    assert "loaded 'a': rank 8" in command("load", "a", folder.name, cwd=folder.parent).stdout
    (listed,) = json.loads(command("list", "--json").stdout)["adapters"]
    assert (listed["name"], listed["path"]) == ("a", str(folder))

    prompt = list(new_sequence(0, "").token_ids)
    (tmp_path / "in").write_text(json.dumps({"prompt_token_ids": prompt}))
    flags = "--input", tmp_path / "in", "--max-tokens", 8, "--json"
    output = json.loads(daemon.cli("generate", *flags, "--lora", "a").stdout)["token_ids"]
    made["wide"].reference.assert_greedy(prompt, output)

    assert json.loads(command("unload", "a", "--json").stdout)["outcome"] == "done"
    again = command("unload", "a")
    assert again.returncode == 1
    assert again.stderr == "stepring lora: unknown name: no adapter 'a' is loaded\n"
    assert "load takes NAME and DIR" in command("load", "a").stderr
