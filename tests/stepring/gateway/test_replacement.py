"""Gateways and daemons that come and go. The device is slow, and counts up from the last token."""

import asyncio
import json
import os
import signal
import socket
import threading
import time
from contextlib import ExitStack, aclosing, closing
from http.client import HTTPConnection

import grpc
import openai
import psutil
import pytest

from executor.cli.listings import OneDaemon
from stepring import Sampling
from stepring.gateway import attachment, fleet, session
from stepring.gateway.attachment import Attachment
from stepring.gateway.fleet import Fleet
from stepring.gateway.host import Host
from stepring.gateway.pipe import LENGTH_BYTES, SocketPipe
from stepring.gateway.routing import Job, Router
from stepring.v1 import executor_pb2 as pb
from stepring.v1.scheduling_pb2 import Piece, Report
from stepring.v1.scheduling_pb2_grpc import SchedulingStub
from tests.daemon import START_TIMEOUT, freeze, is_gone, run_daemon, wait_for
from tests.stepring.gateway.support import NAME, run_gateway

ENDLESS, STEP_SECONDS = 3900, 0.02


@pytest.fixture(scope="module")
def daemons(model):
    settings = {
        "model_name": NAME,
        "backend": "tests.doubles:NullBackend",
        "backend_options": {"step_seconds": STEP_SECONDS},
        "kv_blocks": 1024,
        "freeze_timeout": 3,
        "drain_timeout": 0.1,
        "wait": False,
    }
    with ExitStack() as stack:
        pair = [stack.enter_context(run_daemon(model.folder, **settings)) for _ in range(2)]
        for daemon in pair:
            daemon.wait_ready()
        yield pair


class Stream:
    """It has begun, and goes on until it is closed."""

    def __init__(self, api, model, prompt=(256,)):
        self._whole = counted(model, prompt, ENDLESS)
        self._began, self._chunks_read, self._text = time.monotonic(), 0, ""
        self._chunks = api.complete(list(prompt), ENDLESS, stream=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._chunks.close()

    def assert_goes_on(self):
        """With no token missing and none twice, up to one that cannot have been made yet."""
        made = (time.monotonic() - self._began) / STEP_SECONDS
        while self._chunks_read < made + 2:
            self._text += next(self._chunks).choices[0].text
            self._chunks_read += 1
        assert self._whole.startswith(self._text)
        assert self._text


def counted(model, prompt, count):
    return model.tokenizer.decode([(prompt[-1] + 1 + at) % 512 for at in range(count)])


def group(daemon):
    return daemon.client.status().groups[0]


def is_held_by_another(daemon, pid):
    holder = group(daemon).scheduler
    return bool(holder) and f"pid {pid})" not in holder


def scheduler_pid(daemon):
    return daemon.logged("started the gateways' scheduler")[-1]["pid"]


def kill(api):
    api.process.kill()
    api.process.wait(15)


def test_gateways_share_a_lease_and_a_cache_and_a_dead_one_costs_the_others_nothing(daemons, model):
    daemon, prompt = daemons[0], [300] * 100
    with run_gateway([daemon.address]) as staying:
        with run_gateway([daemon.address], exit_code=-signal.SIGKILL) as dying:
            lost, kept = Stream(dying, model, prompt), Stream(staying, model)
            epoch = group(daemon).epoch
            freeze(dying.process.pid)
            kept.assert_goes_on()
            os.kill(dying.process.pid, signal.SIGCONT)
            lost.assert_goes_on()
            kill(dying)
        with lost, kept:
            kept.assert_goes_on()
        wait_for(lambda: not group(daemon).requests_in_flight)  # so both were aborted
        before = group(daemon)
        assert staying.complete(prompt, 1).choices[0].text == " w301"
        assert group(daemon).computed_tokens - before.computed_tokens < 20
        assert group(daemon).epoch == epoch
    assert not group(daemon).scheduler


def test_a_request_goes_where_other_gateways_have_the_fewest(daemons, model):
    first, second = daemons
    addresses = [first.address, second.address]
    with run_gateway(addresses) as one, run_gateway(addresses) as other, Stream(one, model):
        assert group(first).requests_in_flight
        assert other.is_healthy()  # which asks the daemons
        before = group(second).steps
        other.complete([300], 3)
        assert group(second).steps - before == 3


def test_a_drain_finishes_streams_and_answers_requests_on_kept_connections(daemons, model):
    def ask(connection, tokens):
        body = {"model": NAME, "prompt": [256], "max_tokens": tokens, "stream": True}
        connection.request("POST", "/v1/completions", json.dumps(body))
        return connection.getresponse()

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(place)

    with run_gateway([daemons[0].address], flags=["--drain-delay", 1]) as api:
        place = "127.0.0.1", int(api.address.split(":")[1])
        with closing(HTTPConnection(*place, 30)) as kept:
            freeze(worker := daemons[0].worker_pids[0])
            try:
                kept.request("POST", "/v1/completions", json.dumps({"model": NAME, "prompt": [1]}))
                wait_for(lambda: api.requests == 1)
                api.process.terminate()
                wait_for(lambda: api.fetch("/health")[0] == 503)
                assert api.fetch("/v1/models")[0] == 200
                wait_for(refuses)
            finally:
                os.kill(worker, signal.SIGCONT)
            first = kept.getresponse()
            assert json.load(first)["usage"]["completion_tokens"] == 16
            assert not first.will_close
            second = ask(kept, 3)
            assert second.will_close
            assert second.read().endswith(b"data: [DONE]\n\n")
        api.process.wait(60)


def test_connections_that_wait_to_be_accepted_at_sigterm_are_answered(daemons):
    with run_gateway([daemons[0].address]) as api, ExitStack() as stack:
        freeze(api.process.pid)
        waiting = [stack.enter_context(closing(HTTPConnection(api.address))) for _ in range(100)]
        for each in waiting:
            each.request("GET", "/live")
        api.process.terminate()
        api.process.send_signal(signal.SIGCONT)
        assert {each.getresponse().status for each in waiting} == {200}
        stack.close()
        api.process.wait(60)


def test_a_scheduler_that_dies_or_freezes_is_replaced_under_its_streams(daemons, model):
    daemon = daemons[0]
    with run_gateway([daemon.address]) as api, Stream(api, model) as stream:
        for strike in signal.SIGKILL, signal.SIGSTOP:
            os.kill(pid := scheduler_pid(daemon), strike)
            wait_for(lambda pid=pid: is_gone(pid))
            # For a moment /health may still go by the tokens that came last.
            wait_for(lambda pid=pid: is_held_by_another(daemon, pid), START_TIMEOUT)
            wait_for(api.is_healthy, START_TIMEOUT)
        stream.assert_goes_on()
    assert [each.removeprefix("the gateways' scheduler ") for each in daemon.errors] == [
        "was killed by SIGKILL",
        "was frozen for 3 s",
    ]


def test_a_gateway_waits_for_another_scheduler_to_leave(daemons):
    daemon = daemons[1]
    with ExitStack() as lease:
        lease.enter_context(daemon.client.open("an older gateway"))
        with run_gateway([daemon.address], wait=False) as api:
            wait_for(lambda: "is held by an older gateway" in api.log())
            assert not api.is_healthy()
            lease.close()
            assert api.complete([300], 1).choices[0].text == " w301"


def test_daemons_come_and_go_with_a_file(daemons, model, tmp_path):
    first, second = daemons
    (file := tmp_path / "daemons").write_text(f"{first.address}\n")
    with run_gateway([f"file:{file}"], wait=False) as api:
        with Stream(api, model) as stream:
            file.write_text("half a li")
            wait_for(lambda: "line 1, 'half a li'" in api.log())
            assert api.is_healthy()
            file.write_text(f"{second.address}  # the new one\r\n")
            wait_for(lambda: f"{first.address} is no longer listed" in api.log())
            wait_for(lambda: f"{second.address} is up" in api.log())
            with Stream(api, model):
                before = group(second).sampled_tokens
                api.complete([300], 1)
                assert group(second).sampled_tokens > before
            stream.assert_goes_on()
            assert group(first).requests_in_flight
        wait_for(lambda: not group(first).scheduler)


def test_a_stream_that_outlasts_the_drain_timeout_ends_with_an_error(daemons, model):
    with run_gateway([daemons[0].address], flags=["--drain-timeout", 0]) as api:
        stream = api.complete([256], int(25 / STEP_SECONDS), stream=True)
        api.process.terminate()
        with pytest.raises(openai.APIError, match="the gateway is stopping"):
            list(stream)
        api.process.wait(60)


@pytest.mark.parametrize("sent", [b"\x02\0\0\0\xff\xff", b"\xff\xff\xff\x7f"])
def test_a_client_that_sends_no_orders_loses_only_its_own_stream(daemons, sent):
    daemon, is_over = daemons[1], threading.Event()

    def pieces():
        yield Piece(data=sent)
        is_over.wait(60)

    before = scheduler_pid(daemon)
    with grpc.insecure_channel(daemon.address) as channel:
        list(SchedulingStub(channel).Attach(pieces(), timeout=30))
        is_over.set()
    assert not is_gone(before)


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.01)


def test_a_gateway_that_is_behind_holds_up_no_step_and_then_gets_every_token(daemons, monkeypatch):
    monkeypatch.setattr(session, "MAX_UNSENT_ANSWERS", 2)
    daemon, tokens, rows, reads = daemons[1], 30, [], asyncio.Event()
    write = SocketPipe.write

    async def write_when_read(pipe, data):
        if is_report := pipe in their_ends:
            await reads.wait()
        await write(pipe, data)
        if is_report:
            rows.append(len(Report.FromString(data[LENGTH_BYTES:]).ids))

    async def collect(attached, first):
        job = Job(attached.cards[NAME], [first], Sampling(max_tokens=tokens), ignore_eos=True)
        return [token async for each in attached.generate(job, None) for token in each.token_ids]

    async def fall_behind():
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            attached = Attachment(daemon.address)
            tasks.create_task(attached.run())
            reads.set()
            await until(lambda: attached.is_up)
            reads.clear()
            made = group(daemon).sampled_tokens + 2 * tokens
            answers = [tasks.create_task(collect(attached, first)) for first in (0, 100)]
            await until(lambda: group(daemon).sampled_tokens >= made)
            reads.set()
            await asyncio.wait(answers)
            attached.leave()
        return [each.result() for each in answers]

    async def serve(host, pipe, serve=Host.serve):
        their_ends.append(pipe)
        await serve(host, pipe)

    their_ends = []
    monkeypatch.setattr(Attachment, "_attach", Attachment._host_here)
    monkeypatch.setattr(Host, "serve", serve)
    monkeypatch.setattr(SocketPipe, "write", write_when_read)
    wait_for(lambda: not group(daemon).scheduler)
    assert asyncio.run(fall_behind()) == [list(range(n, n + tokens)) for n in (1, 101)]
    assert max(rows) == 3


def test_jobs_leave_a_silent_daemon_which_serves_again_once_it_speaks(daemons, monkeypatch):
    monkeypatch.setattr(fleet, "LONG_OUTAGE", 0)
    first, second = daemons

    async def follow():
        listings = [OneDaemon(each.address) for each in daemons]
        async with asyncio.timeout(60), Fleet(listings).running() as members:
            await until(lambda: sum(each.is_up for each in members) == 2)
            router, (silent, _) = Router(members), members
            job = Job(router.cards[NAME], [0], Sampling(max_tokens=500))
            async with aclosing(router.generate(job)) as outputs:
                tokens = (await anext(outputs)).token_ids
                assert not silent.is_idle
                monkeypatch.setattr(attachment, "STATUS_TIMEOUT", 1.5)
                await silent.refresh()
                freeze(first.process.pid)
                try:
                    while not silent.is_idle:
                        tokens += (await anext(outputs)).token_ids
                    assert (silent.is_up, silent.is_expected) == (False, False)
                finally:
                    first.process.send_signal(signal.SIGCONT)
                await until(lambda: silent.is_up and not group(first).requests_in_flight)
                tokens += (await anext(outputs)).token_ids
                assert group(second).requests_in_flight
                assert tokens == list(range(1, len(tokens) + 1))

    asyncio.run(follow())


def test_jobs_leave_a_long_outage_only_for_a_daemon_that_is_up(daemons, monkeypatch):
    monkeypatch.setattr(fleet, "LONG_OUTAGE", 0)
    monkeypatch.setattr(fleet, "READ_SECONDS", 0.01)
    first, second = daemons
    listed = [first.address]

    class Listing:
        async def read(self):
            return list(listed)

    async def follow():
        async with asyncio.timeout(60), Fleet([Listing()]).running() as members:
            router = Router(members)
            job = Job(await router.find(NAME), [0], Sampling(max_tokens=500))
            async with aclosing(router.generate(job)) as outputs:
                tokens = (await anext(outputs)).token_ids
                (paused,) = members
                first.client.recover(pb.RECOVERY_COMMAND_PAUSE)
                await until(lambda: paused.down_for > 3 * fleet.REVIEW_SECONDS)
                assert paused.usage.running + paused.usage.waiting == 1

                listed[:] = ["unix:/nowhere"]
                await until(lambda: len(list(members)) == 2 and list(members)[1] is paused)
                assert NAME in router.cards  # it was down when it left, and is the last with it

                listed[:] = [second.address]
                while not group(second).requests_in_flight:
                    tokens += (await anext(outputs)).token_ids
                tokens += (await anext(outputs)).token_ids
                assert tokens == list(range(1, len(tokens) + 1))
                await until(lambda: not group(first).scheduler)

    try:
        asyncio.run(follow())
    finally:
        first.client.recover(pb.RECOVERY_COMMAND_RESUME)


def test_a_stream_outlasts_the_drains_of_every_daemon_and_the_restart_of_the_last(daemons, model):
    first, second = daemons
    schedulers = [psutil.Process(scheduler_pid(each)) for each in daemons]
    with (
        run_gateway([first.address, second.address], flags=["--wait", 600]) as api,
        Stream(api, model) as stream,
    ):
        for daemon in daemons:
            wait_for(lambda daemon=daemon: group(daemon).requests_in_flight)
            daemon.process.terminate()
            assert daemon.exit_code() == 0
        assert not any(each.is_running() for each in schedulers)
        first.start()
        stream.assert_goes_on()
        assert not second.errors


def test_health_asks_no_daemon_whose_answer_would_wait_behind_its_tokens(daemons):
    daemon, _ = daemons

    async def follow():
        async with asyncio.timeout(60), Fleet([OneDaemon(daemon.address)]).running() as members:
            await until(lambda: any(each.is_up for each in members))
            router, (attached,), asked = Router(members), members, []
            refresh = attached.refresh
            attached.refresh = lambda: asked.append(True) or refresh()
            job = Job(router.cards[NAME], [0], Sampling(max_tokens=500))
            async with aclosing(router.generate(job)) as outputs:
                await anext(outputs)
                assert await router.is_healthy()
                assert not asked
            assert await router.is_healthy()
            assert asked

    asyncio.run(follow())
