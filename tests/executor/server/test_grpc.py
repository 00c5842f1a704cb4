import asyncio
import json
import queue
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from stepring import AsyncClient, StepringError
from stepring.v1 import executor_pb2 as pb
from stepring.v1.executor_pb2_grpc import ExecutorStub
from tests.daemon import free_address, wait_for
from tests.doubles import Fault
from tests.executor.support import step_of

OPEN = pb.RunRequest(open=pb.Open()).SerializeToString()


def run_raw(daemon, *requests):
    with grpc.insecure_channel(daemon.address) as channel:
        run = channel.stream_stream(
            "/stepring.v1.Executor/Run", response_deserializer=pb.RunResponse.FromString
        )
        try:
            return list(run(iter(requests), timeout=30))
        finally:
            wait_for(lambda: not daemon.client.status().groups[0].scheduler)


def test_reflection_describes_every_service(daemon):
    with grpc.insecure_channel(daemon.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        services = set(database.get_services())
        assert {"stepring.v1.Executor", "stepring.v1.Admin", "grpc.health.v1.Health"} <= services
        assert all(database.FindFileContainingSymbol(name).service for name in services)


def test_health_answers_for_its_services_only(daemon):
    with grpc.insecure_channel(daemon.address) as channel:
        health = HealthStub(channel)
        for service in ("", "readiness", "liveness", "stepring.v1.Executor"):
            reply = health.Check(HealthCheckRequest(service=service), timeout=10)
            assert reply.status == HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError) as error:
            health.Check(HealthCheckRequest(service="other"), timeout=10)
        assert error.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_health_watch_sees_the_start_and_the_drain(faulty, release):
    starting = faulty({"at_load": "wait"}, wait=False)
    with starting as daemon, grpc.insecure_channel(daemon.address) as channel:
        daemon.client.wait_healthy(60, "liveness")
        watch = HealthStub(channel).Watch(HealthCheckRequest(), timeout=120)
        seen = [next(watch).status]
        release.touch()
        seen.append(next(watch).status)
        daemon.process.terminate()
        seen.append(next(watch).status)
    names = [HealthCheckResponse.ServingStatus.Name(each) for each in seen]
    assert names == ["NOT_SERVING", "SERVING", "NOT_SERVING"]


@pytest.mark.parametrize(
    ("requests", "text"),
    [
        ([pb.RunRequest(step=pb.Step()).SerializeToString()], "must be an Open"),
        ([pb.RunRequest(open=pb.Open(dp_group=1)).SerializeToString()], "dp_group"),
        ([OPEN, b"\xff\xff\xff"], "not a valid RunRequest"),
    ],
)
def test_a_broken_stream_is_ended_with_the_cause(daemon, requests, text):
    with pytest.raises(grpc.RpcError) as error:
        run_raw(daemon, *requests)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert text in error.value.details()


def test_a_second_open_and_an_empty_request_are_answered_with_errors(daemon):
    codes = [each.error.code for each in run_raw(daemon, OPEN, OPEN, b"")]
    assert codes == [pb.CODE_UNSPECIFIED, pb.CODE_INVALID_ARGUMENT, pb.CODE_INVALID_ARGUMENT]


def test_a_message_past_4_mb_passes_and_one_past_the_limit_is_refused(daemon):
    limit = daemon.client.info().limits.max_message_bytes
    with daemon.client.open() as stream:
        stream.run(step_of(1))
        stream.run(pb.Cleanup(sequence_ids=[2**63] * 1_000_000 + [1]))
        assert stream.run(pb.Step(sequence_ids=[1])).refused
        with pytest.raises(StepringError, match=f"the limit is {limit}"):
            stream.send(pb.Open(scheduler="x" * limit))
    with pytest.raises(grpc.RpcError) as error:
        run_raw(daemon, OPEN, bytes(limit + 1))
    assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_second_scheduler_is_told_who_holds_the_lease(daemon):
    with daemon.client.open("first\none") as stream:
        stream.run(step_of(1))
        with pytest.raises(StepringError, match="held by firstone") as error, daemon.client.open():
            pass
        assert error.value.code == grpc.StatusCode.ALREADY_EXISTS
        assert stream.run(pb.Step(sequence_ids=[1])).token_counts == [1]
    with daemon.client.open() as stream:
        assert "unknown" in stream.run(pb.Step(sequence_ids=[1])).refused[0].message


def test_a_frozen_scheduler_loses_its_lease(null):
    script = "import stepring, sys\nwith stepring.Client(sys.argv[1]).open(): sys.stdin.read()"
    with null(keepalive=1) as daemon:
        command = [sys.executable, "-c", script, daemon.address]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as scheduler:
            try:
                wait_for(lambda: daemon.client.status().groups[0].scheduler)
                scheduler.send_signal(signal.SIGSTOP)
                wait_for(lambda: not daemon.client.status().groups[0].scheduler, timeout=15)
            finally:
                scheduler.kill()
        with daemon.client.open() as stream:
            assert stream.run(step_of(1)).token_ids == [2]


def test_a_long_step_holds_up_neither_health_nor_pings_and_bounds_the_queue(faulty, release):
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with faulty() as daemon, grpc.insecure_channel(daemon.address, pings) as channel:
        requests = queue.SimpleQueue()
        responses = ExecutorStub(channel).Run(iter(requests.get, None), timeout=120)
        requests.put(pb.RunRequest(open=pb.Open()))
        epoch = next(responses).epoch
        for id_ in range(40):
            step = step_of(Fault.SPIN if id_ == 0 else id_, id_)
            requests.put(pb.RunRequest(id=id_, epoch=epoch, step=step))
        requests.put(None)

        wait_for(lambda: daemon.client.status().groups[0].requests_in_flight == 16)
        time.sleep(4)  # gRPC's default would end the connection at the third ping
        assert daemon.cli("health").stdout == "ready\n"
        assert daemon.cli("health", "--live").stdout == "live\n"
        assert daemon.client.status().groups[0].requests_in_flight == 16

        release.touch()
        answers = [(each.id, each.result.token_ids[0]) for each in responses]
    assert answers == [(0, Fault.SPIN + 1), *((id_, id_ + 1) for id_ in range(1, 40))]


def test_the_blocking_client_works_from_any_thread(daemon):
    with ThreadPoolExecutor(4) as threads, daemon.client.open() as stream:
        assert len(set(threads.map(lambda _: daemon.client.status().pid, range(8)))) == 1
        assert threads.submit(stream.run, step_of(1)).result().token_counts == [1]


def test_the_async_client_says_why_another_loop_will_not_do(daemon):
    async def use_from_two_loops():
        async with AsyncClient(daemon.address) as client:
            with pytest.raises(StepringError, match="only on the event loop that made it"):
                await asyncio.to_thread(asyncio.run, client.info())
            return await client.info()

    assert asyncio.run(use_from_two_loops()) == asyncio.run(use_from_two_loops())


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_works_as_it_is(null):
    with null(listen=(address := free_address())):
        for method, key, value in (
            ("grpc.health.v1.Health/Check", "status", "SERVING"),
            ("stepring.v1.Admin/GetStatus", "state", "STATE_READY"),
        ):
            output = subprocess.check_output(["grpcurl", "-plaintext", address, method], timeout=30)
            assert json.loads(output)[key] == value
