"""What an edge does about a cloud that is absent, lost, slow or another model's."""

import json
import os
import shutil
import threading
from contextlib import closing

import grpc
import psutil
import pytest

from executor.layerwise.compatibility import disagreement, shortage
from stepring import StepringError
from stepring.channel import blocking_channel
from stepring.v1 import executor_pb2 as pb
from stepring.v1.layerwise_pb2 import Claim, EdgeMessage, Pass, Terms
from stepring.v1.layerwise_pb2_grpc import LayerwiseStub
from tests.chaos.cable import Cable
from tests.daemon import cli, free_address, generate, prefill, run_daemon, wait_for
from tests.executor.layerwise.pair import Tap, run_pair
from tests.executor.layerwise.support import SMALL, prompts_of

SHORT = {"max_model_len": 256}


@pytest.fixture(scope="module")
def cloud(model):
    with run_daemon(model, role="cloud", listen=free_address(), wait=False, **SHORT) as daemon:
        yield daemon


def says(daemon, text):
    def detail():
        assert daemon.process.poll() is None, daemon.log_file.read_text()
        return daemon.logged("listening") and daemon.client.status().detail

    wait_for(lambda: text in (detail() or ""), 120)


def test_an_absent_silent_or_restarted_cloud_is_waited_for(model, reference, cloud):
    def restart():
        cloud.kill()
        says(edge, "waiting for the cloud")
        assert not edge.client.is_healthy()
        cloud.start()

    def fall_silent():
        cable.state = "silent"
        says(edge, "waiting for the cloud")
        cable.state = "up"

    prompts = prompts_of(7, 30, 12)
    with closing(Cable(cloud.address)) as cable:
        cable.state = "reset"
        settings = {"role": "edge", "cloud": cable.address, "keepalive": 2} | SHORT
        with run_daemon(model, wait=False, **settings) as edge:
            says(edge, f"waiting for the cloud at {cable.address}")
            cable.state = "up"
            cloud.wait_ready()
            edge.wait_ready()
            pids = edge.worker_pids
            for count, fault in enumerate((restart, fall_silent), 1):
                for prompt, output in zip(prompts, generate(edge, prompts, 40, fault), strict=True):
                    assert len(output) == 40
                    reference.assert_greedy(prompt, output)
                assert "the cloud at" in edge.wait_recovered(count).cause
            assert edge.worker_pids == pids


def test_a_cloud_that_only_beats_misses_the_steps_deadline(model, cloud):
    with (
        Tap(cloud.address) as tap,
        run_daemon(model, role="edge", cloud=tap.address, step_timeout=2, **SMALL) as edge,
    ):
        tap.answers.clear()
        with edge.client.open() as stream:
            stream.send(prefill(pb.NewSequence(token_ids=[1, 2], block_ids=[0])))
            error = stream.receive().error
        assert error.code == pb.CODE_DEADLINE_EXCEEDED
        assert error.message == "the cloud did not answer in 2 s"
        edge.wait_recovered()


def test_a_draining_cloud_lets_running_requests_finish(model, reference):
    with run_pair(model, cloud={"tp": 2, "sp": 2}, **SMALL) as pair:
        (prompt,) = prompts_of(9)
        stop = pair.cloud.process.terminate
        (output,) = generate(pair.edge, [prompt], 60, stop, recovery_timeout=30)
        assert output == reference.greedy(prompt, 60)
        assert pair.cloud.exit_code() == 0
        assert "says: it is draining" in pair.edge.client.status().incidents[0].cause


def test_another_split_and_other_weights_are_refused_by_name(model, cloud, tmp_path):
    tuned = shutil.copytree(model, tmp_path / "tuned")
    with (tuned / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    with run_daemon(tuned, role="edge", cloud=cloud.address, last_layers=2, wait=False) as edge:
        assert edge.exit_code() == os.EX_CONFIG
        assert "last_layers is 2 on the edge and 1 on the cloud" in edge.errors[-1]
        assert "the weights' hash is" in edge.errors[0]


def test_a_cloud_grows_to_a_promise_and_refuses_bad_passes(cloud):
    cloud.wait_ready()
    wait_for(lambda: not cloud.client.status().groups[0].scheduler)
    blocks = cloud.client.info().kv.device_blocks + 1
    good = {"computed": [0], "lengths": [1], "block_ids": [blocks - 1], "hidden": bytes(512)}
    bad = [
        {"block_ids": [blocks]},
        {"block_ids": []},
        {"computed": []},
        {"lengths": [0]},
        {"hidden": b"short"},
        {"copy": pb.BlockPairs(sources=[1])},
        {"computed": [1]},
        {"block_ids": [0, 0], "computed": [0, 0], "lengths": [1, 1], "hidden": bytes(1024)},
    ]

    def answers(claim, *passes):
        def messages():
            yield EdgeMessage(claim=claim)
            yield from (EdgeMessage(forward=Pass(**each)) for each in passes)
            ended.wait(60)

        ended = threading.Event()
        with blocking_channel(cloud.address, None) as channel:
            call = LayerwiseStub(channel).Pair(messages(), timeout=60)
            call.add_done_callback(lambda _: ended.set())
            kinds = (each for each in call if each.WhichOneof("kind") in ("hidden", "refusal"))
            return [next(kinds) for _ in passes]

    with pytest.raises(grpc.RpcError, match="it has 1 DP groups"):
        answers(Claim(dp_group=1), good)
    *refused, answer = answers(Claim(device_blocks=blocks), *(good | x for x in bad), good)
    assert [each.refusal.partition(":")[0] for each in refused] == [next(iter(x)) for x in bad]
    assert len(answer.hidden) == 512
    assert cloud.client.info().kv.device_blocks == blocks

    wait_for(lambda: not cloud.client.status().groups[0].scheduler)
    early, _, late = answers(Claim(), good | {"computed": [1]}, good, good | {"computed": [1]})
    assert "only 0 have been written in this epoch" in early.refusal, "it was the last edge's"
    assert len(late.hidden) == 512


def test_differences_and_shortages_are_named():
    edge = Terms(facts={"dtype": "float32", "protocol": "1"}, limits={"max_step_tokens": 64})

    def against(limit=64, **facts):
        cloud = Terms(facts=dict(edge.facts) | facts, limits={"max_step_tokens": limit})
        return disagreement(edge, cloud)

    assert against(limit=128) == ""
    assert against(limit=32) == "max_step_tokens is 64 on the edge and only 32 on the cloud"
    assert against(dtype="float16") == "dtype is float32 on the edge and float16 on the cloud"
    assert against(dtype="", protocol="2") == "protocol is 1 on the edge and 2 on the cloud"
    promised = pb.KvInfo(device_blocks=48)
    assert shortage(promised, Terms(most_blocks=48)) == ""
    assert "promised 48 blocks, and the cloud has room for 47" in shortage(
        promised, Terms(most_blocks=47)
    )


def test_check_shows_the_split(model):
    flags = "--model", model, "--role", "edge", "--cloud", "127.0.0.1:7651", "--first-layers", 2
    shown = " ".join(cli("check", *flags).stdout.split())
    assert (
        "cloud 127.0.0.1:7651 edge runs the embedding, the first 2 and the last 1 layers" in shown
    )
    assert "cloud runs the 2 of 5 layers between" in shown


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--role cloud --backend vllm", "the vllm backend cannot run a layerwise cloud"),
        ("--role cloud --last-layers 4", "leave the cloud none of the model's 5 layers"),
        ("--role edge --backend no", "an edge needs a cloud"),
        ("--cloud unix:c --backend no", "only an edge has a cloud"),
        ("--role edge --cloud 192.0.2.1:1 --backend no", "hidden states would go to anyone"),
    ],
)
def test_check_refuses(model, flags, text):
    """A backend that does not exist spares it the import of torch."""
    done = cli("check", "--json", "--model", model, *flags.split())
    assert done.returncode == os.EX_CONFIG
    assert text in "\n".join(json.loads(done.stdout)["problems"])


def test_a_cloud_that_holds_passes_for_its_profiler_is_not_taken_for_hung(model, tmp_path):
    sides = {"edge": {"step_timeout": 3}, "cloud": {"profile_dir": tmp_path}}
    with run_pair(model, **sides, **SMALL) as pair, pair.edge.client.open() as stream:
        pair.cloud.client.start_profile()
        worker = psutil.Process(pair.cloud.worker_pids[0])
        worker.suspend()  # as still as one that writes a large trace
        with pytest.raises(StepringError, match="Deadline"):
            pair.cloud.client.stop_profile(timeout=2)
        stream.send(prefill(pb.NewSequence(token_ids=prompts_of(7)[0], block_ids=[0])))
        with pytest.raises(StepringError, match="no answer"):
            stream.receive(timeout=4.5)
        worker.resume()
        assert len(stream.receive().result.token_ids) == 1
        assert not pair.edge.client.status().incidents
