"""What the gateway makes of listings, messages and daemons that fail, with no process."""

import asyncio
import dataclasses
import logging
import socket
import threading

import grpc
import pytest

from executor.cli.listings import AddressFile, DnsName, OneDaemon, listing
from stepring import Handover, Output, Sampling, StepringError
from stepring.gateway import wire
from stepring.gateway.cards import cards_of
from stepring.gateway.hosted import Levelled
from stepring.gateway.names import ModelCard
from stepring.gateway.pipe import framed, messages, over_socket
from stepring.gateway.routing import DRAINED, MAX_MOVES, Job, Router
from stepring.v1 import executor_pb2 as pb
from stepring.v1.scheduling_pb2 import Piece

Code = grpc.StatusCode
SCORES = [pb.Logprobs(logprob=-1, top_token_ids=[4], top_logprobs=[-0.5])]


@pytest.mark.parametrize(
    "content",
    [
        b"a:1\nunix:/run/b\n[::1]:3\n",
        b"\xef\xbb\xbfa:1\r\n\r\n  unix:/run/b\t# the second\r\n# none\r\n[::1]:3",
        "a:1\r\nunix:/run/b\r\n[::1]:3\r\n".encode("utf-16"),
        b"# caf\xe9\ra:1\runix:/run/b\r[::1]:3\r",
    ],
)
def test_a_file_of_daemons_as_people_save_it(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    assert asyncio.run(AddressFile(tmp_path / "file").read()) == ["a:1", "unix:/run/b", "[::1]:3"]


@pytest.mark.parametrize("line", ["a", "a:1 b:2", "a:1,b:2", "http://a:1", "unix:b", "a\0:1"])
def test_a_line_that_is_not_one_daemon_is_named(line, tmp_path):
    (tmp_path / "file").write_text(f"good:1\n{line}\n")
    with pytest.raises(ValueError, match=r"^line 2, "):
        asyncio.run(AddressFile(tmp_path / "file").read())


def test_a_host_may_be_called_file_or_dns():
    kinds = [type(listing(each)) for each in ("file:1", "dns:1", "file:a", "dns:a:1")]
    assert kinds == [OneDaemon, OneDaemon, AddressFile, DnsName]


def test_every_field_of_a_job_and_its_answers_crosses_the_wire():
    card = ModelCard("tuned", "base", 0, 0, "identity", 0, origin="origin")
    job = Job(
        card,
        [1, 2],
        Sampling(seed=3),
        ignore_eos=True,
        cache_salt="salt",
        generated=(4,),
        weights="weights",
        request_id="request",
        images=(b"image",),
    )
    output = Output([1], SCORES, "stop", "weights", SCORES, 5)
    handover = Handover("why", "peer", "handle", [1], SCORES, b"asked", 2, "weights", SCORES)
    for sent, write, read in (
        (job, wire.write_job, wire.read_job),
        (output, wire.write_output, wire.read_output),
        (handover, wire.write_handover, wire.read_handover),
    ):
        unset = [each.name for each in dataclasses.fields(sent) if not getattr(sent, each.name)]
        assert unset == ["is_pinned"] * (sent is job), "set the new field here, and carry it"
        assert read(write(sent)) == sent
    assert wire.read_handover(wire.write_handover(Handover())) == Handover()


def test_the_daemon_logs_all_of_its_schedulers_traceback_as_an_error():
    failure = ValueError, ValueError("why"), None
    record = logging.LogRecord("stepring", logging.ERROR, "", 0, "it failed", (), failure)
    assert Levelled().format(record).splitlines() == ["40 it failed", "40 ValueError: why"]


def test_messages_are_whole_however_the_pipe_cuts_them():
    sent = [Piece(data=b"x" * size) for size in (0, 1, 3, 1 << 20, 0, 2)]

    async def receive():
        async with over_socket(ours) as pipe:
            return [Piece.FromString(each) async for each in messages(pipe)]

    def send():
        with theirs:
            data = b"".join(map(framed, sent))
            for byte in data[:30]:
                theirs.sendall(bytes([byte]))
            theirs.sendall(data[30:])

    ours, theirs = socket.socketpair()
    threading.Thread(target=send).start()
    assert asyncio.run(receive()) == sent


class Failing:
    """Stands for a daemon that, each time, gives so many tokens and then fails or finishes."""

    is_up, is_updating, is_expected, other_jobs = True, False, False, 0

    def __init__(self, turns, weights="full", sampled="sampled"):
        model = pb.ModelInfo(name="m", weights_fingerprint=weights, sampled_fingerprint=sampled)
        self.cards, self.turns, self.jobs = cards_of(pb.Info(model=model), 1), list(turns), []

    async def cached_tokens(self, job):
        return 0

    async def generate(self, job, _):
        self.jobs.append(job)
        tokens, field = self.turns.pop(0)
        self.is_up, weights = bool(self.turns), self.cards["m"].weights
        for _ in range(tokens):
            yield Output([7], [], None, weights)
        if field is not None:
            raise StepringError(Code.UNAVAILABLE, "gone", field)
        yield Output([8], [], "stop", weights)


def run(*daemons):
    async def collect():
        job = Job(daemons[0].cards["m"], [1], Sampling())
        outputs = Router(daemons, wait=0).generate(job)
        return [token async for each in outputs for token in each.token_ids]

    return asyncio.run(collect())


def test_only_unplanned_moves_with_no_token_between_them_are_counted():
    crashes, end = [(0, "")] * MAX_MOVES, (0, None)
    assert run(Failing([*crashes, *[(0, DRAINED)] * 10, end])) == [8]
    assert run(Failing([*crashes, (1, DRAINED), *crashes, end])) == [7, 8]
    with pytest.raises(StepringError, match="gone"):
        run(Failing([*crashes, (0, ""), end]))


@pytest.mark.parametrize("lack", [{"weights": "updated"}, {"max_images": 0}, {"room": 0}])
def test_a_job_waits_for_its_daemon_to_recover_if_the_other_would_refuse_it(lack):
    class Recovering(Failing):
        is_expected = True

        async def generate(self, job, handover):
            try:
                async for output in super().generate(job, handover):
                    yield output
            finally:
                self.is_up = False
                asyncio.get_running_loop().call_later(0.01, setattr, self, "is_up", True)

    async def collect():
        outputs = Router([own, other], wait=0).generate(Job(card, [1], Sampling(), images=(b"",)))
        return [token async for each in outputs for token in each.token_ids]

    own, other = Recovering([(1, ""), (0, None)]), Failing([(0, None)])
    card = dataclasses.replace(own.cards["m"], max_images=1, room=8)
    own.cards, other.cards = {"m": card}, {"m": dataclasses.replace(card, **lack)}
    assert asyncio.run(collect()) == [7, 8]
    assert not other.jobs


def test_a_job_passes_through_the_first_release_and_keeps_its_full_fingerprint():
    new, back = Failing([(1, DRAINED)]), Failing([(0, None)])
    old = Failing([(1, DRAINED)], weights="sampled", sampled="")
    assert run(new, old, back) == [7, 7, 8]
    assert [each.jobs[0].weights for each in (new, old, back)] == ["", "sampled", "full"]


def test_models_that_only_the_first_release_confuses_do_not_share_a_name():
    old = Failing([(1, DRAINED)], weights="sampled", sampled="")
    one, other = Failing([(1, DRAINED)]), Failing([(1, DRAINED)], weights="other")
    with pytest.raises(StepringError, match="another model of that name gets no requests"):
        run(old, one, other)
    assert len(one.jobs + other.jobs) == 1
