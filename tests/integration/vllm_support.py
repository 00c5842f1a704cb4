"""What the tests of the vllm backend share, on the cpu and on the doubled NPU."""

import random
from contextlib import ExitStack
from ipaddress import ip_address
from pathlib import Path

import psutil

from stepring.v1 import executor_pb2 as pb
from tests.conformance.rounding import assert_drawn
from tests.daemon import prefill, tokens_by_row

# A Spec's sizes for a single rank.
ALONE = dict.fromkeys(("tp", "dp", "cp", "sp", "ep", "etp", "nodes"), 1)
DRAW = pb.Sampling(temperature=0.9, seed=7, frequency_penalty=0.5)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(512), k=length)


def assert_serves(daemon, reference, dp=1):
    """Each DP group runs a greedy and a drawn sequence, of other lengths than its neighbours'.

    They start together and the first stops early, so the others go on while it is idle.
    """
    with ExitStack() as stack:
        runs = []
        for group in range(dp):
            stream = stack.enter_context(daemon.client.open(dp_group=group))
            prompts = prompt(45 + 30 * group, group), prompt(20 - group, group)
            greedy = pb.NewSequence(id=0, token_ids=prompts[0], block_ids=[2])
            drawn = pb.NewSequence(id=1, token_ids=prompts[1], block_ids=[0], sampling=DRAW)
            stream.send(prefill(greedy, drawn, iterations=6 + 6 * group))
            runs.append((stream, prompts))
        for group, (stream, prompts) in enumerate(runs):
            outputs = tokens_by_row(stream.receive().result)
            stream.run(pb.Step(dummy=True))
            last = stream.run(pb.Step(sequence_ids=[0, 1])).token_ids
            assert [len(each) for each in outputs] == [6 + 6 * group] * 2
            reference.assert_greedy(prompts[0], [*outputs[0], last[0]])
            assert_drawn(reference, prompts[1], [*outputs[1], last[1]], DRAW)


def assert_closed(daemon):
    """The workers listen only on loopback, and have nothing in /dev/shm that could outlive them."""
    for worker in map(psutil.Process, daemon.worker_pids):
        listening = [c.laddr for c in worker.net_connections() if c.status == psutil.CONN_LISTEN]
        assert listening, "gloo always listens"
        assert all(ip_address(each.ip).is_loopback for each in listening), listening
        files = [each.path for each in worker.memory_maps()]
        assert not [f for f in files if f.startswith("/dev/shm/") and Path(f).exists()]
