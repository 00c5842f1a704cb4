"""A model that overflows on chosen tokens, adapters that always do, and what must then hold."""

import json
import random

import numpy as np
from safetensors.numpy import load_file, save_file

from stepring.v1 import executor_pb2 as pb
from tests.checkpoints import tiny_checkpoint
from tests.conformance.support import sequence
from tests.daemon import prefill, tokens_by_row
from tests.executor.lora.support import load

POISON = 509  # its values in the first layer are infinite
TRIGGER = 510  # POISON follows it
HUGE = 511  # finite, but its squares are not, in any dtype that is wider than float16
CAUSE = "not finite (NaN or infinity)"


def overflowing_checkpoint(folder, family="llama", largest=3e38, **config):
    """Two of its hidden dimensions are 0 for all other tokens. `largest` fits the dtype."""
    path = tiny_checkpoint(folder, family, **config) / "model.safetensors"
    weights = load_file(path)
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    for name, tensor in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "w2.weight")):
            tensor[1] = 0
    embedding[:, :2], head[POISON:] = 0, 0
    embedding[POISON, 0], embedding[TRIGGER, 1], head[POISON, 1] = 10, 10, 100
    embedding[HUGE, 2:] = min(1e20, largest / 1e3)
    weights["model.layers.0.self_attn.v_proj.weight"][:, 0] = largest
    save_file(weights, path, metadata={"format": "pt"})
    return folder


def overflowing_adapter(folder, a, b):
    """All of its A is `a`, and all of its B is `b`."""
    folder.mkdir()
    config = {
        "peft_type": "LORA",
        "r": 2,
        "lora_alpha": 2,
        "target_modules": r".*0.self_attn.o_proj",
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    module = "base_model.model.model.layers.0.self_attn.o_proj"
    halves = {"A": np.full((2, 128), a, np.float32), "B": np.full((128, 2), b, np.float32)}
    tensors = {f"{module}.lora_{name}.weight": half for name, half in halves.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def prompt(length, seed=0):
    return random.Random(seed).choices(range(POISON), k=length)


def run_blind(stream, *requests):
    """Sends all before it reads any answer. Gives each sequence's tokens, and the results."""
    epoch, tokens, results = stream.epoch.number, {}, []
    for request in requests:
        stream.send(request)
    for request in requests:
        response = stream.receive()
        assert (response.error.message, response.epoch.number) == ("", epoch)
        if isinstance(request, pb.Step):
            results.append(result := response.result)
            for id_, new in zip(request.sequence_ids, tokens_by_row(result), strict=True):
                tokens.setdefault(id_, []).extend(new)
    return tokens, results


def failed(result):
    for error in result.refused:
        assert (error.code, CAUSE in error.message) == (pb.CODE_DATA_LOSS, True), error
    return [error.sequence_id for error in result.refused]


def assert_only_the_broken_rows_fail(daemon, reference):
    """In a prompt, in a chunk of one, and in a decode. Then others take their blocks."""
    good, broken = prompt(5), [*prompt(4), POISON, *prompt(4)]
    first = prefill(
        sequence(1, broken, [1], logprobs=2),
        sequence(0, good, [0], logprobs=2),
        sequence(2, broken + good, [2], temperature=1, top_p=0.9),
        sequence(3, [*good, TRIGGER], [3], repetition_penalty=1.1),
    )
    first.token_counts[2] = len(broken)
    second = pb.Step(sequence_ids=[0, 1, 2, 3], token_counts=[1, 1, len(good), 1])
    heirs = [sequence(4 + n, prompt(2, n), [1 + n]) for n in range(3)]
    with daemon.client.open() as stream:
        tokens, results = run_blind(
            stream,
            first,
            second,
            pb.Step(sequence_ids=[3, 0], iterations=2),
            pb.Cleanup(sequence_ids=[1, 2, 3]),
            prefill(*heirs, iterations=3),
            # Its block is taken before anyone knows that it has failed.
            prefill(sequence(7, broken, [4])),
            pb.Cleanup(sequence_ids=[7]),
            prefill(sequence(8, prompt(3), [4]), iterations=3),
        )
    assert [failed(result) for result in results] == [[1, 2], [3], [], [], [7], []]
    assert [list(result.skipped_ids) for result in results[:3]] == [[], [1, 2], [3]]
    assert [tokens[id_] for id_ in (1, 2, 3, 7)] == [[], [], [POISON], []]
    assert {entry.sequence_id for result in results for entry in result.logprobs} == {0}
    for id_, token_ids in (0, good), (8, prompt(3)):
        reference.assert_greedy(token_ids, tokens[id_])
    for heir in heirs:
        reference.assert_greedy(heir.token_ids, tokens[heir.id])
    assert not daemon.client.status().incidents


def assert_adapters_fail_alone(daemon, reference, folder):
    """The first overflows to infinity, and the second only in a norm."""
    for name, a in ("infinite", 1e20), ("huge", 1):
        daemon.client.probe()
        load(daemon, name, overflowing_adapter(folder / name, a, 1e20))
        rows = [sequence(id_, prompt(6, id_), [id_]) for id_ in range(3)]
        rows[1].adapter.name = name
        with daemon.client.open() as stream:
            tokens, [result] = run_blind(stream, prefill(*rows, iterations=2))
            deep = daemon.cli("health", "--deep")
            tokens[2] += stream.run(pb.Step(sequence_ids=[2])).token_ids
        assert (failed(result), tokens[1]) == ([1], [])
        assert deep.returncode == 1
        for message in result.refused[0].message, deep.stderr:
            assert f"adapter '{name}' are {CAUSE}" in message
        for id_ in 0, 2:
            reference.assert_greedy(rows[id_].token_ids, tokens[id_])
        daemon.client.unload_lora(name, force=True)
    assert daemon.cli("health", "--deep").returncode == 0
    assert not daemon.client.status().incidents
