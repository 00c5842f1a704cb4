"""A lane with no process behind it."""

from types import SimpleNamespace

from executor.dispatch.lane import Lane
from stepring.v1.worker_pb2 import Call


def make_lane(ranks, absent=None):
    sent = []
    outlet = SimpleNamespace(post=lambda raw: sent.append(Call.FromString(raw)))
    return Lane(range(ranks), [outlet], absent or {}), sent
