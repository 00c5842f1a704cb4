"""A lease's queued steps: their deadlines, and what becomes of them when it ends."""

from tests.daemon import wait_for
from tests.doubles import Fault
from tests.executor.support import step_of


def test_waiting_for_its_turn_does_not_count_against_a_step(null):
    with (
        null(step_timeout=3, backend_options={"step_seconds": 0.35}) as daemon,
        daemon.client.open() as stream,
    ):
        for id_ in range(12):
            stream.send(step_of(id_, id_))
        assert [stream.receive().result.token_ids[0] for _ in range(12)] == list(range(1, 13))


def test_a_refusal_that_its_scheduler_never_reads_leaves_no_error_in_the_log(faulty, release):
    with faulty() as daemon:
        with daemon.client.open() as stream:
            stream.send(step_of(Fault.SLEEP))
            stream.epoch.number += 1
            stream.send(step_of(1, 2))
            wait_for(lambda: daemon.logged("blocked in a kernel"))
        wait_for(lambda: daemon.logged("the lease ended"))
        release.touch()
        daemon.process.terminate()
        assert (daemon.exit_code(), daemon.errors) == (0, [])


def test_a_departed_schedulers_queued_steps_are_skipped_by_all_ranks_alike(faulty, release):
    with faulty({"collective": True}, tp=2) as daemon:
        with daemon.client.open() as stream:
            stream.send(step_of(Fault.SLEEP))
            stream.send(step_of(Fault.ANNOUNCE, 2))
            wait_for(lambda: daemon.logged("blocked in a kernel"))
        wait_for(lambda: daemon.logged("queued steps will be skipped"))
        release.touch()
        with daemon.client.open() as stream:
            assert stream.run(step_of(Fault.ANNOUNCE, 3)).token_counts == [1]
        events = [each["event"] for each in wait_for(lambda: daemon.logged("running sequence"))]
        assert events == ["running sequence 3"]
