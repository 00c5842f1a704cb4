"""Checkpoints whose drafts are accepted, and requests that must not notice them."""

import asyncio
import json
import os
import random
import re
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from stepring import AsyncClient, Sampling, Scheduler
from stepring.v1.lora_pb2 import LORA_OUTCOME_DONE
from tests.checkpoints import tiny_checkpoint
from tests.conformance.rounding import assert_drawn
from tests.executor.transfer.support import schedulers
from tests.pipelines import assert_logprobs

CYCLE, HIDDEN, LAYERS = 12, 128, 4  # the tokens of the cycle are the characters from ! to ,
FIRST_LAYER = "model.layers.0."
SETTINGS = {
    "kv_blocks": 48,
    "max_model_len": 256,
    "max_step_tokens": 48,
    "max_step_sequences": 4,
    "thinking_start": "A",
    "thinking_stop": "B",
    "early_stopping_text": "CDB",
}
THINKING_START = ord("A") - ord("!")
_DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_nextn_predict_layers": 1,
    "num_key_value_heads": 4,
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank"], 64),
    **dict.fromkeys(["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"], 32),
    "first_k_dense_replace": 0,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "routed_scaling_factor": 1.0,
    "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
}


def cycling_checkpoint(folder, family="llama", **config):
    """Mostly counts round a cycle, until its context says otherwise. Its later layers do little.

    So n-grams predict it fairly well, and its first layer alone very well, but only from the
    right KV.
    """
    tiny_checkpoint(folder, family, num_hidden_layers=LAYERS, **config)
    weights, chance = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    marks = chance.normal(size=(CYCLE, HIDDEN))
    embedding = marks[np.arange(512) % CYCLE] + 0.3 * chance.normal(size=(512, HIDDEN))
    # EAGLE has neither the first norm nor the last, so these must change nothing but a scale.
    weights["model.embed_tokens.weight"] = embedding / np.sqrt((embedding**2).mean(1))[:, None]
    for name in FIRST_LAYER + "input_layernorm.weight", "model.norm.weight":
        weights[name] = np.ones(HIDDEN)
    weights["lm_head.weight"][:CYCLE] += np.roll(marks, 1, axis=0) * 15 / HIDDEN
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight", "w2.weight")):
            is_attention = name.endswith("o_proj.weight")
            weights[name] *= (1 if is_attention else 0.3) if FIRST_LAYER in name else 0.01
    _save(weights, folder)
    return folder


def draft_checkpoint(model, folder):
    """The model's first layer, as a model of its own."""
    shutil.copytree(model, folder)
    weights = load_file(model / "model.safetensors")
    _save({k: v for k, v in weights.items() if FIRST_LAYER in k or ".layers." not in k}, folder)
    return _with_config(folder, num_hidden_layers=1)


def eagle_checkpoint(model, folder):
    """A head that runs the model's first layer, on the tokens and a little of the hidden states."""
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    layer = _first_layer(model, "layers.0.")
    del layer["layers.0.input_layernorm.weight"]
    _save(layer | {"fc.weight": np.hstack([np.eye(HIDDEN), 0.01 * np.eye(HIDDEN)])}, folder)
    return _with_config(folder, num_hidden_layers=1)


def eagle3_checkpoint(model, folder):
    """A head with a vocabulary of its own, which counts on by two from the hidden states."""
    eagle_checkpoint(model, folder)
    layer, ones = _first_layer(model, "midlayer."), np.ones(HIDDEN)
    for name in (f"midlayer.self_attn.{each}_proj.weight" for each in "qkv"):
        layer[name] = 0.1 * np.hstack([layer[name]] * 2)
    embedding = load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    layer |= {"midlayer.hidden_norm.weight": ones, "norm.weight": ones}
    layer["fc.weight"] = np.hstack([np.eye(HIDDEN)] * 3)
    layer["lm_head.weight"] = np.roll(embedding[:CYCLE], 2, axis=0)
    _save(layer, folder)
    return _with_config(folder, draft_vocab_size=CYCLE, eagle_aux_hidden_state_layer_ids=[1, 2, 3])


def mtp_checkpoint(model, folder):
    """A Qwen2 `model` as MiMo, whose layer for the token after next is likewise its first."""
    shutil.copytree(model, folder)
    name = "model.mtp_layers.0."
    weights = load_file(model / "model.safetensors") | _first_layer(model, name)
    weights |= {
        f"{name}{n}_layernorm.weight": np.ones(HIDDEN) for n in ("token", "hidden", "final")
    }
    weights[f"{name}input_proj.weight"] = np.hstack([0.01 * np.eye(HIDDEN), np.eye(HIDDEN)])
    _save(weights, folder)
    return _with_config(folder, architectures=["MiMoForCausalLM"], num_nextn_predict_layers=1)


def deepseek_checkpoint(folder):
    """A cycling DeepSeek V3, whose layer for the token after next is likewise its first."""
    weights = load_file(cycling_checkpoint(folder, "qwen3_moe") / "model.safetensors")
    chance, ones = np.random.default_rng(2), np.ones(HIDDEN)
    shapes = {"q_a_proj": (64, HIDDEN), "q_b_proj": (4 * 64, 64)}
    shapes |= {"kv_a_proj_with_mqa": (64 + 32, HIDDEN), "kv_b_proj": (4 * 64, 64)}
    weights = {k: v for k, v in weights.items() if not re.search(r"attn\.[qkv]_", k)}
    for layer in (f"model.layers.{index}." for index in range(LAYERS)):
        for name, shape in shapes.items():
            weights[f"{layer}self_attn.{name}.weight"] = chance.normal(0, shape[1] ** -0.5, shape)
        weights |= {f"{layer}self_attn.{n}_a_layernorm.weight": np.ones(64) for n in ("q", "kv")}
        weights[f"{layer}mlp.gate.e_score_correction_bias"] = chance.normal(0, 0.1, 8)
        for name in (f"{each}_proj.weight" for each in ("gate", "up", "down")):
            weights[f"{layer}mlp.shared_experts.{name}"] = weights[f"{layer}mlp.experts.0.{name}"]
    _save(weights, folder)
    mtp = {"enorm": ones, "hnorm": ones, "shared_head.norm": ones}
    mtp["eh_proj"] = np.hstack([np.eye(HIDDEN), 0.01 * np.eye(HIDDEN)])
    mtp["embed_tokens"] = weights["model.embed_tokens.weight"]
    mtp["shared_head.head"] = weights["lm_head.weight"]
    last = f"model.layers.{LAYERS}."
    weights |= _first_layer(folder, last) | {f"{last}{k}.weight": v for k, v in mtp.items()}
    _save(weights, folder)
    return _with_config(folder, **_DEEPSEEK)


def load_adapter(daemon, folder):
    """It changes the first layer's values, and so the tokens."""
    folder.mkdir()
    chance, name = np.random.default_rng(1), f"base_model.model.{FIRST_LAYER}self_attn.v_proj"
    shapes = {"A": (8, HIDDEN), "B": (64, 8)}
    halves = {f"{name}.lora_{n}.weight": chance.normal(0, 0.2, size) for n, size in shapes.items()}
    _save(halves, folder, "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": r".*0.*v_proj"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    result = daemon.client.load_lora("tuned", folder)
    assert result.outcome == LORA_OUTCOME_DONE, result.message


def _first_layer(model, prefix):
    weights = load_file(model / "model.safetensors")
    return {k.replace(FIRST_LAYER, prefix): v for k, v in weights.items() if FIRST_LAYER in k}


def _save(weights, folder, name="model.safetensors"):
    tensors = {key: np.ascontiguousarray(value, np.float32) for key, value in weights.items()}
    save_file(tensors, Path(folder, name), metadata={"format": "pt"})


def _with_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@dataclass
class Request:
    prompt: list
    sampling: Sampling
    lora: str | None = None


def request(length, *ending, lora=None, max_tokens=24, **sampling):
    """Its prompt has been round the cycle twice."""
    start = random.Random(length).choices(range(100, 512), k=length)
    prompt = [*start, *ending, *range(CYCLE), *range(CYCLE), 0]
    return Request(prompt, Sampling(max_tokens=max_tokens, logprobs=2, **sampling), lora)


GREEDY = [request(5), request(70, max_tokens=29)]
SEEDED = [
    request(9, temperature=0.8, top_p=0.95, seed=3),
    request(2, temperature=0.5, seed=4, frequency_penalty=0.6, repetition_penalty=1.1),
]
RULED = [
    request(3, stop_token_ids=[5], min_tokens=9, bad_words=[{"token_ids": [7, 8]}]),
    request(4, grammar={"regex": "[!-,]{10}x[!-,]{10}"}, stop_token_ids=[500]),
    request(6, THINKING_START, thinking_budget=7),
]


async def answer(scheduler, asked, **options):
    """The tokens, their logprobs, and why it ended."""
    outputs = scheduler.generate(asked.prompt, asked.sampling, lora=asked.lora, **options)
    outputs = [output async for output in outputs]
    tokens = [token for output in outputs for token in output.token_ids]
    return tokens, [entry for each in outputs for entry in each.logprobs], outputs[-1].finish_reason


def answers(daemon, *batches, **options):
    async def run():
        async with AsyncClient(daemon.address) as client, Scheduler(client, **options) as scheduler:
            return [
                each
                for batch in batches
                for each in await asyncio.gather(*(answer(scheduler, asked) for asked in batch))
            ]

    return asyncio.run(run())


def totals(daemon):
    """Tokens drafted and accepted so far."""
    groups = daemon.client.status().groups
    return np.sum([(group.drafted_tokens, group.accepted_tokens) for group in groups], axis=0)


def assert_equal(found, expected, tolerance=1e-3):
    for (tokens, entries, reason), (*theirs, their_reason) in zip(found, expected, strict=True):
        assert (tokens, reason) == (theirs[0], their_reason)
        values = [[entry.logprob for entry in each] for each in (entries, theirs[1])]
        assert values[0] == pytest.approx(values[1], abs=tolerance)


def assert_as_transformers(reference, requests, found):
    for asked, (tokens, entries, _) in zip(requests, found, strict=True):
        assert len(tokens) == asked.sampling.max_tokens
        assert_drawn(reference, asked.prompt, tokens, asked.sampling)
        assert_logprobs(reference, asked.prompt, tokens, entries)


def assert_no_token_changes(daemon, reference, least_accepted, adapted=False):
    """`least_accepted` is a share of the drafts for greedy requests."""
    before = totals(daemon)
    found = answers(daemon, GREEDY)
    drafted, accepted = totals(daemon) - before
    assert accepted >= max(20, least_accepted * drafted), (drafted, accepted)

    rest = [SEEDED, RULED[:2], RULED[2:] + [request(5, lora="tuned")] * adapted]
    found += answers(daemon, *rest, iterations=3)
    assert_as_transformers(reference, GREEDY + SEEDED, found[:4])
    further = totals(daemon) - before - (drafted, accepted)
    assert further[0] > further[1] > 20, further
    if adapted:
        assert found[-1][0] != found[0][0]

    before = totals(daemon)
    assert_equal(found, answers(daemon, GREEDY + SEEDED, rest[1] + rest[2], speculate=False))
    assert (totals(daemon) == before).all()


def assert_drafts_from_pulled_kv(prefill, decode, reference, least_accepted):
    async def run():
        async with schedulers(prefill, decode, prefix_caching=False) as (first, second):
            found = [await answer(second, asked, prefill=first) for asked in GREEDY]
            assert second.counters.pulls == len(GREEDY)
            return found

    before = totals(decode)
    assert_as_transformers(reference, GREEDY, asyncio.run(run()))
    drafted, accepted = totals(decode) - before
    assert accepted >= max(20, least_accepted * drafted), (drafted, accepted)


def assert_recovers(daemon, reference, least_accepted):
    """The last rank dies in the middle of a request. Drafts must be as good afterwards."""
    asked = request(40, max_tokens=60)
    incidents, victim = len(daemon.client.status().incidents), daemon.worker_pids[-1]

    async def run():
        async with AsyncClient(daemon.address) as client, Scheduler(client) as scheduler:
            tokens, entries, at_death = [], [], None
            async for output in scheduler.generate(asked.prompt, asked.sampling):
                tokens += output.token_ids
                entries += output.logprobs
                if len(tokens) > 4 and at_death is None:
                    os.kill(victim, signal.SIGKILL)
                    at_death = totals(daemon)
            return (tokens, entries, None), totals(daemon) - at_death

    found, (drafted, accepted) = asyncio.run(run())
    assert len(daemon.client.status().incidents) == incidents + 1
    assert_as_transformers(reference, [asked], [found])
    assert accepted >= max(15, least_accepted * drafted), (drafted, accepted)
