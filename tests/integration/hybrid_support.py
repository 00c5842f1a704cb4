"""What must hold for a hybrid model on any device and layout. The daemon has STATES states."""

import os
import signal

from stepring.v1 import executor_pb2 as pb
from tests.conformance.support import sequence
from tests.daemon import generate, prefill
from tests.overflow import prompt, run_blind

STATES = 4


def assert_chunks_and_reused_states(daemon, reference):
    """Rows stop, sit out and are replaced while others go on, with no wait for any answer."""
    assert daemon.client.info().kv.states == STATES
    prompts = [prompt(70, 1), prompt(1, 2), prompt(2, 3), prompt(9, 4), prompt(1, 5), prompt(3, 6)]
    stop = int(reference.logits(prompts[3])[-1].argmax())
    new = [sequence(id_, each, [id_ % STATES]) for id_, each in enumerate(prompts)]
    new[3].sampling.CopyFrom(pb.Sampling(allowed_token_ids=[stop], stop_token_ids=[stop]))
    with daemon.client.open() as stream:
        tokens, results = run_blind(
            stream,
            pb.Step(new_sequences=new[:4], sequence_ids=[0, 1, 3], token_counts=[5, 1, 9]),
            pb.Step(sequence_ids=[3, 0, 2, 1], token_counts=[1, 1, 1, 1]),
            pb.Step(dummy=True),
            pb.Step(sequence_ids=[0, 2, 3], token_counts=[40, 1, 1]),
            pb.Step(sequence_ids=[1, 0, 2], token_counts=[1, 24, 1], iterations=6),
            pb.Cleanup(sequence_ids=[0, 1]),
            prefill(*new[4:], iterations=6),
        )
        daemon.client.probe()  # with every state taken
        last, _ = run_blind(stream, pb.Step(sequence_ids=[5, 2, 4], iterations=4))
    assert not [error for result in results for error in result.refused]
    assert (tokens.pop(3), results[1].skipped_ids) == ([stop], [3])
    outputs = {id_: tokens[id_] + last.get(id_, []) for id_ in sorted(tokens)}
    assert list(map(len, outputs.values())) == [6, 8, 11, 10, 10]
    for id_, output in outputs.items():
        reference.assert_greedy(prompts[id_], output)


def assert_outlives_a_worker(daemon, reference, count=60):
    """The replacement maps the weights, and the scheduler computes its requests again."""
    prompts, pid = [prompt(45), prompt(1, 1)], daemon.worker_pids[-1]
    outputs = generate(daemon, prompts, count, meanwhile=lambda: os.kill(pid, signal.SIGKILL))
    status = daemon.client.status()
    assert "hybrid model" in status.incidents[-1].kv_lost
    assert all(each.not_kept.startswith("the KV is not kept") for each in status.workers)
    assert status.groups[0].reclaimed_tokens == 0
    for asked, output in zip(prompts, outputs, strict=True):
        assert len(output) == count
        reference.assert_greedy(asked, output)
