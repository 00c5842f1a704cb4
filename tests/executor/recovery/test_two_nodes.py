"""KV that outlives a fault, and updates of the weights, on a real model that spans two nodes."""

import asyncio
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from stepring import AsyncClient, Sampling, Scheduler, StepringError
from stepring.v1 import executor_pb2 as pb
from tests.daemon import generate, prefill, run_nodes, wait_for
from tests.executor.model.support import edit_json
from tests.executor.recovery.support import kill, next_incident, reclaim
from tests.reference import Reference
from tests.workers.kept.support import changed, retrain

Code = grpc.StatusCode
PROMPT = list(range(100, 120))
GATED = "tests.executor.recovery.gated_update:GatedUpdateBackend"


@pytest.fixture(scope="module")
def roots(tiny_llama, tmp_path_factory):
    """The master's and the slave's."""
    roots = [tmp_path_factory.mktemp("weights").resolve() for _ in range(2)]
    for root in roots:
        shutil.copytree(tiny_llama, root / "old")
        changed(tiny_llama, root / "new", retrain)
    return roots


@pytest.fixture(scope="module")
def tokens(roots):
    found = {name: Reference(roots[0] / name).greedy(PROMPT, 24) for name in ("old", "new")}
    assert found["old"][:4] != found["new"][:4]
    return found


@pytest.fixture(scope="module")
def nodes(tiny_llama, roots):
    settings = {"tp": 2, "kv_blocks": 8, "swap_gib": 0.0001, "backend": GATED}
    slave = {"weights_dir": roots[1]}
    with run_nodes(tiny_llama, weights_dir=roots[0], slave=slave, **settings) as nodes:
        yield nodes


@pytest.fixture
def master(nodes, roots):
    """With the old weights, and after a good step."""
    master = nodes[0]
    master.wait_ready()
    if master.client.status().weights.path == "new":
        master.client.update_weights("old")
    with master.client.open() as stream:
        stream.run(pb.Step(dummy=True))
    return master


def assert_runs(master, tokens):
    assert generate(master, [PROMPT], 4) == [tokens[:4]]


def test_a_sequence_goes_on_from_its_kv_until_that_is_in_doubt(master, tokens):
    def resumed(blocks, **moves):
        new = pb.NewSequence(id=1, token_ids=[*PROMPT, tokens["old"][0]], block_ids=blocks)
        new.computed_tokens = 20
        return stream.run(prefill(new, **moves))

    with master.client.open() as stream:
        stream.run(prefill(pb.NewSequence(id=1, token_ids=PROMPT, block_ids=[5, 2])))
        stream.run(pb.Step(swap_out={"sources": [5, 2], "targets": [1, 0]}))
        assert not kill(master, 1).kv_lost
        kept = reclaim(stream)
        assert (kept.device_tokens, kept.host_tokens[:2]) == ([0, 0, 4, 0, 0, 16, 0, 0], [4, 16])
        result = resumed([5, 2])
        assert (result.token_ids, result.computed_tokens) == (tokens["old"][1:2], 1)
        with pytest.raises(StepringError, match="send it ahead of any other request"):
            stream.run(pb.Reclaim())

        master.client.recover(pb.RECOVERY_COMMAND_PAUSE)
        master.client.recover(pb.RECOVERY_COMMAND_RESUME)
        assert reclaim(stream).device_tokens[2] == 5
        result = resumed([0, 1], swap_in={"sources": [1, 0], "targets": [0, 1]})
        assert result.token_ids == tokens["old"][1:2]
        assert master.client.status().groups[0].reclaimed_tokens == 81

        # A scheduler that does not ask for it has none.
        assert not kill(master, 0).kv_lost
        with pytest.raises(StepringError, match="is not the current one"):
            stream.run(pb.Cleanup())
        assert "only 0 have been written" in resumed([5, 2]).refused[0].message

        kill(master, 0)
        assert "no good step since the fault before" in kill(master, 1).kv_lost
        kept = reclaim(stream)
        assert (kept.device_tokens, "no good step" in kept.why_not) == ([], True)


def test_running_requests_finish_on_the_old_weights_and_new_ones_wait(master, tokens, roots):
    before = master.client.update_weights("old").model  # which tells the double its root

    async def run():
        async with AsyncClient(master.address) as client, Scheduler(client) as scheduler:

            async def complete(count):
                outputs = scheduler.generate(PROMPT, Sampling(max_tokens=count), ignore_eos=True)
                return [token async for output in outputs for token in output.token_ids]

            await complete(2)  # which fills the prefix cache
            (roots[0] / "slow").touch()
            running = asyncio.create_task(complete(24))
            update = asyncio.create_task(client.update_weights(roots[0] / "new"))
            while not scheduler.is_updating:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            assert not running.done()
            (roots[0] / "slow").unlink()
            return await asyncio.gather(running, complete(4), update)

    old, new, update = asyncio.run(run())
    assert (old, new) == (tokens["old"], tokens["new"][:4])
    assert update.model == master.client.info().model
    assert update.model.weights_updates == before.weights_updates + 1
    assert update.model.weights_fingerprint != before.weights_fingerprint

    done = master.cli("weights", "update", "old", "--json")
    assert json.loads(done.stdout)["identity"] == before.weights_fingerprint


def test_a_stream_that_does_not_finish_keeps_its_weights(master, tokens):
    with master.client.open("the laggard") as stream, ThreadPoolExecutor() as threads:
        stream.run(prefill(pb.NewSequence(id=1, token_ids=PROMPT, block_ids=[0, 1])))
        with pytest.raises(StepringError, match="DP group 0 is held by the laggard") as refusal:
            master.client.update_weights("new", drain_seconds=1.2)
        assert refusal.value.code == Code.DEADLINE_EXCEEDED

        update = threads.submit(master.client.update_weights, "new")
        wait_for(lambda: master.client.status().weights.stage == "waiting for running requests")
        with pytest.raises(StepringError, match="another update is waiting"):
            master.client.update_weights("new")
        stream.send(pb.Step(sequence_ids=[1]))
        response = stream.receive()
        assert (response.state, response.weights_update) == (pb.STATE_DRAINING, True)
        assert response.result.token_ids == tokens["old"][1:2]
        stream.run(pb.Cleanup(sequence_ids=[1]))
        update.result(60)  # an idle stream is ended
        with pytest.raises(StepringError, match="is replacing its weights"):
            stream.run(pb.Step(dummy=True))


def test_folders_that_are_refused(master, tokens, roots, tiny_llama):
    def spoilt(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] = float("nan")  # in the slave's part

    for index, root in enumerate(roots):
        changed(tiny_llama, root / "nan", spoilt)
        changed(tiny_llama, root / "lacking", lambda tensors: tensors.pop("model.norm.weight"))
        changed(tiny_llama, root / "uneven", retrain if index else lambda _: None)
        edit_json(shutil.copytree(tiny_llama, root / "rope") / "config.json", rope_theta=7)
        os.truncate(shutil.copytree(tiny_llama, root / "cut") / "model.safetensors", 9000)
    root = roots[0]
    shutil.copytree(tiny_llama, root / "alone")
    (root / "link").symlink_to(tiny_llama)
    (shutil.copytree(tiny_llama, root / "inner") / "model.safetensors").unlink()
    shutil.copytree(root / "inner", root / "index")
    (root / "inner" / "model.safetensors").symlink_to(tiny_llama / "model.safetensors")
    index = {"weight_map": {"lm_head.weight": str(tiny_llama / "model.safetensors")}}
    (root / "index" / "model.safetensors.index.json").write_text(json.dumps(index))

    identity, pids = master.client.info().model, master.worker_pids
    outside = (str(tiny_llama), f"../{roots[1].name}/new", "link", "inner", "index")
    for path, words in {
        **dict.fromkeys(outside, "leads outside --weights-dir"),
        "": "give 1 to",
        "a\0b": "cannot read",
        "alone": "rank 1: .*alone is no folder",
        "uneven": "differs between nodes 0 and 1",
        "rope": "rope_theta is 7 on disk",
        "cut": "model.safetensors",
        "lacking": "model.norm.weight",
        "nan": "NaN",
    }.items():
        with pytest.raises(StepringError, match=words) as refusal:
            master.client.update_weights(path)
        assert refusal.value.code == Code.INVALID_ARGUMENT, path
    assert (master.client.info().model, master.worker_pids) == (identity, pids)
    assert_runs(master, tokens["old"])


@pytest.mark.parametrize(("gate", "outcome"), [("loaded", "old"), ("settling", "new")])
def test_a_kill_during_an_update_leaves_all_ranks_with_the_same(
    master, tokens, roots, gate, outcome
):
    (gate := roots[1] / gate).touch()
    with ThreadPoolExecutor() as threads:
        update = threads.submit(master.client.update_weights, "new")
        wait_for(gate.read_text)
        recovered = next_incident(master)
        os.kill(master.worker_pids[1], signal.SIGKILL)
        wait_for(update.done)
        gate.unlink()
        recovered()
    error = update.exception()
    assert (error and error.code) == (Code.ABORTED if outcome == "old" else None)
    assert_runs(master, tokens[outcome])


def test_a_slave_follows_its_master_to_the_new_weights_and_back(nodes, master, tokens, roots):
    master.client.update_weights("new")
    nodes[1].kill()
    master.wait_state(pb.STATE_RECOVERING)
    nodes[1].start()
    master.wait_ready()
    assert_runs(master, tokens["new"])

    for model in "new", "old":  # the slave was started on the old ones
        master.kill()
        master.start(model=roots[0] / model)
        master.wait_ready()
        assert_runs(master, tokens[model])
        assert master.client.status().workers[1].restarts == (model == "old")
