"""What every layout is held to, and certificates for its nodes."""

import os
import random
import subprocess

from stepring import Tls
from stepring.v1 import executor_pb2 as pb
from tests.conformance.rounding import assert_prompt_logprobs
from tests.conformance.support import sequence
from tests.daemon import ROOT, generate

SMALL = {"kv_blocks": 48, "max_model_len": 256}


def assert_gives_reference_tokens(daemon, reference, **options):
    prompts = assert_decodes_greedily(daemon, reference, **options)
    assert_scores_a_prompt(daemon, reference, prompts[1])


def assert_decodes_greedily(daemon, reference, count=8, **options):
    """A ragged batch, in chunks, on every DP group. Gives its prompts."""
    numbers = random.Random(0)
    prompts = [[numbers.randrange(500) for _ in range(length)] for length in (1, 37, 5, 20, 9)]
    outputs = generate(daemon, prompts, count, max_step_tokens=24, **options)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output) == count
        reference.assert_greedy(prompt, output)
    return prompts


def assert_scores_a_prompt(daemon, reference, prompt):
    """In two chunks, the first behind another row."""
    blocks = range(1, 2 + len(prompt) // daemon.client.info().kv.block_size)
    added = [sequence(1, prompt[:3], [0]), sequence(2, prompt, blocks, prompt_logprobs=2)]
    steps = [
        pb.Step(new_sequences=added, sequence_ids=[1, 2], token_counts=[3, 20]),
        pb.Step(sequence_ids=[2], token_counts=[len(prompt) - 20]),
    ]
    with daemon.client.open() as stream:
        parts = [part for step in steps for part in stream.run(step).prompt_logprobs]
    entries = [entry for part in parts for entry in part.entries]
    assert_prompt_logprobs(reference, prompt, entries, top=2)


def make_cert(folder, name, *addresses, days=1):
    """By the recipe in the manual."""
    command = [ROOT / "examples/make_certs.sh", folder, name, *addresses]
    env = os.environ | {"DAYS": str(days)}
    subprocess.run(command, env=env, check=True, capture_output=True, timeout=60)
    return Tls(folder / f"{name}.pem", folder / f"{name}.key", folder / "ca.pem")
