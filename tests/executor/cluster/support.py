"""What every layout is held to, and certificates for its nodes."""

import os
import random
import subprocess

from stepring import Tls
from tests.daemon import ROOT, generate

SMALL = {"kv_blocks": 48, "max_model_len": 256}


def assert_gives_reference_tokens(daemon, reference, count=8, **options):
    """A ragged batch, in chunks, on every DP group."""
    numbers = random.Random(0)
    prompts = [[numbers.randrange(500) for _ in range(length)] for length in (1, 37, 5, 20, 9)]
    outputs = generate(daemon, prompts, count, max_step_tokens=24, **options)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len(output) == count
        reference.assert_greedy(prompt, output)


def make_cert(folder, name, *addresses, days=1):
    """By the recipe in the manual."""
    command = [ROOT / "examples/make_certs.sh", folder, name, *addresses]
    env = os.environ | {"DAYS": str(days)}
    subprocess.run(command, env=env, check=True, capture_output=True, timeout=60)
    return Tls(folder / f"{name}.pem", folder / f"{name}.key", folder / "ca.pem")
