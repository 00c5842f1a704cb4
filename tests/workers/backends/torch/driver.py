"""Does the runner's part, so that a test can drive the backend in process."""

import json

import torch

from executor.errors import ConfigError
from stepring.v1.executor_pb2 import Limits, Sampling
from stepring.v1.worker_pb2 import Findings, Spec
from workers.backends.torch import TorchBackend
from workers.placement import Placement
from workers.sequence import Row, Sequence


def check(model_dir, **settings):
    from tests.resolved import model_fields  # the ranks of a mesh import this module

    limits = Limits(max_step_tokens=1024, max_step_sequences=16)
    defaults = {"device": "cpu", "tp": 1, "max_model_len": 512, "limits": limits}
    try:
        findings = Findings(spec=Spec(**model_fields(model_dir) | defaults | settings))
    except ConfigError as error:
        return Findings(problems=error.problems)
    TorchBackend.check(findings)
    return findings


def unloaded(model_dir, local_workers=1, **settings):
    findings = check(model_dir, **settings)
    assert not findings.problems
    return TorchBackend(findings.spec, Placement(0, 1, 0, local_workers, 0))


def start(model_dir, kv_blocks=128, **settings):
    backend = unloaded(model_dir, kv_blocks=kv_blocks, **settings)
    backend.allocate(backend.load().device_blocks)
    return backend


def edit_config(model_dir, remove=(), **changes):
    path = model_dir / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: config[key] for key in config if key not in remove}))


def sequence(token_ids, block_ids=(), id=0, prompt_length=None, **sampling):
    prompt_length = prompt_length or len(token_ids)
    return Sequence(
        id, list(token_ids), prompt_length, 0, list(block_ids), Sampling(**sampling), 2**31
    )


def step(backend, rows):
    sampling = [row.sequence for row in rows if row.samples]
    sampled = backend.run(rows)
    for row in rows:
        row.sequence.computed += row.count
    for owner, token in zip(sampling, sampled.token_ids, strict=True):
        owner.token_ids.append(token)
    return sampled


def generate(backend, sequences, count, chunk=lambda: 2**31):
    """Runs until each has `count` more tokens. Returns their logprobs, by sequence id."""
    ends = {s: len(s.token_ids) + count for s in sequences}
    logprobs = {s.id: [] for s in sequences}
    while running := [s for s in sequences if len(s.token_ids) < ends[s]]:
        rows = [Row(s, min(chunk(), len(s.token_ids) - s.computed)) for s in running]
        for id, entry in step(backend, rows).logprobs.items():
            logprobs[id].append(entry)
    return logprobs


def dense(logprobs):
    """From entries that list the whole vocabulary to a tensor of (entries, vocab)."""
    ids = torch.tensor([list(entry.top_token_ids) for entry in logprobs])
    values = torch.tensor([list(entry.top_logprobs) for entry in logprobs])
    return torch.full_like(values, torch.nan).scatter(1, ids, values)
