import json
from pathlib import Path

from stepring.v1 import executor_pb2 as pb
from tests.daemon import prefill


def run_two_steps(daemon, dp_group=0):
    with daemon.client.open(dp_group=dp_group) as stream:
        stream.run(prefill(pb.NewSequence(id=1, token_ids=[5, 6, 7], block_ids=[1])))
        stream.run(pb.Step(sequence_ids=[1], iterations=2))


def assert_shows_two_steps(path):
    """Each is a slice in Chrome's trace format, with the model's operators inside it."""
    slices = [e for e in json.loads(Path(path).read_text())["traceEvents"] if e["ph"] == "X"]
    steps = sorted((e for e in slices if e["name"].startswith("step ")), key=lambda e: e["ts"])
    assert [step["name"] for step in steps] == [
        "step 2 (rows: 1, tokens: 3, iterations: 1)",
        "step 3 (rows: 1, tokens: 1, iterations: 2)",
    ]
    for step in steps:
        assert any(
            e["name"].startswith("aten::")
            and e["tid"] == step["tid"]
            and 0 <= e["ts"] - step["ts"] <= step["dur"]
            for e in slices
        )


def assert_profiles(daemon):
    """Returns the traces' paths."""
    daemon.client.start_profile()
    run_two_steps(daemon)
    traces = daemon.client.stop_profile().traces
    assert [trace.rank for trace in traces] == list(range(len(daemon.worker_pids)))
    for trace in traces:
        assert not trace.error
        assert_shows_two_steps(trace.path)
    return [Path(trace.path) for trace in traces]
