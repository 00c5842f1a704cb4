"""Waits for recoveries, and asks for them."""

import json
import os
import signal

from stepring.v1 import executor_pb2 as pb
from tests.daemon import wait_for


def next_incident(daemon):
    """Gives a function that waits for the recovery from a fault that is yet to come."""
    known = [incident.time for incident in daemon.client.status().incidents]

    def recovered():
        status = daemon.client.status()
        new = [incident for incident in status.incidents if incident.time not in known]
        return status.state == pb.STATE_READY and new

    return lambda: wait_for(recovered, 60)[0]


def recover(daemon, command):
    """The exit code, the state afterwards, and whether each device succeeded."""
    done = daemon.cli("recover", command, "--json")
    answer = json.loads(done.stdout)
    return done.returncode, answer["state"], [result["ok"] for result in answer["results"]]


def kill(daemon, rank, how=signal.SIGKILL):
    recovered = next_incident(daemon)
    os.kill(daemon.worker_pids[rank], how)
    return recovered()


def reclaim(stream):
    """As an idle scheduler, which first has to learn of the new epoch."""
    for _ in range(2):
        stream.send(pb.Reclaim())
        response = stream.receive()
        if response.error.code != pb.CODE_ABORTED:
            break
    assert response.HasField("kept"), response
    return response.kept
