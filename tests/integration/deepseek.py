"""Tiny random checkpoints of DeepSeek V3. Ascend's kernels need the real sizes of its heads."""

import json
import os
import re
from unittest.mock import patch

import numpy as np
from safetensors.numpy import load_file, save_file

from tests import quantized, speculation
from tests.checkpoints import tiny_checkpoint
from tests.integration.vllm_support import prompt

HIDDEN, HEADS, LAYERS, EXPERTS, WIDTH = 128, 4, 3, 16, 64
LATENT, ROPE = 512, 64
ATTENTION = {
    "q_lora_rank": 64,
    "kv_lora_rank": LATENT,
    "qk_rope_head_dim": ROPE,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "head_dim": ROPE,
}
YARN = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
CONFIG = ATTENTION | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_key_value_heads": HEADS,
    "max_position_embeddings": 1024,
    "first_k_dense_replace": 1,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "moe_intermediate_size": WIDTH,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "rope_scaling": YARN,
}


def checkpoint(folder, **config):
    """A dense layer, and two with routed and shared experts."""
    tiny_checkpoint(folder, "llama", num_hidden_layers=LAYERS)
    weights, chance = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    weights = {name: each for name, each in weights.items() if ".self_attn." not in name}
    for index in range(LAYERS):
        weights |= _attention(f"model.layers.{index}.self_attn", chance, 0.7)
        if index:
            mlp = f"model.layers.{index}.mlp"
            weights = {name: each for name, each in weights.items() if mlp not in name}
            weights |= _experts(mlp, chance)
    return _save(folder, weights, CONFIG | config)


def mtp_checkpoint(folder):
    """One that counts round a cycle, and whose layer for the token after next is its first."""
    weights = load_file(speculation.deepseek_checkpoint(folder) / "model.safetensors")
    for index in range(speculation.LAYERS + 1):
        gain = 0.01 if index % speculation.LAYERS else 1
        weights |= _attention(f"model.layers.{index}.self_attn", np.random.default_rng(0), gain / 2)
    return _save(folder, weights, ATTENTION)


def w8a8(source, folder):
    """As ModelSlim quantizes the real one, which leaves kv_b_proj as it is."""
    matrix = re.compile(r"(.*(?<!kv_b)(?<!eh)_proj(?:_with_mqa)?)\.weight")
    with patch.object(quantized, "_MATRIX", matrix):
        return quantized.modelslim(source, folder, "bfloat16")


def assert_serves_vllms_engine(model, daemon, reference):
    """Through the plug-in, with a prompt that is longer than a step."""
    from vllm import SamplingParams

    from tests.integration.vllm_plugin_support import PRIVATE, run_engine

    asked = prompt(daemon.client.info().limits.max_step_tokens + 9)
    with patch.dict(os.environ, PRIVATE, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
        os.environ.pop("VLLM_MLA_DISABLE", None)
        with run_engine(model, daemon.address) as llm:
            greedy = SamplingParams(temperature=0, max_tokens=8)
            [result] = llm.generate({"prompt_token_ids": asked}, greedy, use_tqdm=False)
    reference.assert_greedy(asked, result.outputs[0].token_ids)


def _matrix(chance, outputs, inputs, gain=1.0):
    return chance.normal(0, gain / inputs**0.5, (outputs, inputs))


def _attention(prefix, chance, gain):
    tensors = {
        "q_a_proj": _matrix(chance, 64, HIDDEN),
        "q_a_layernorm": chance.normal(1, 0.2, 64),
        "q_b_proj": _matrix(chance, HEADS * (128 + ROPE), 64),
        "kv_a_proj_with_mqa": _matrix(chance, LATENT + ROPE, HIDDEN),
        "kv_a_layernorm": chance.normal(1, 0.2, LATENT),
        "kv_b_proj": _matrix(chance, HEADS * 256, LATENT),
        "o_proj": _matrix(chance, HIDDEN, HEADS * 128, 2 * gain),
    }
    return {f"{prefix}.{name}.weight": tensor for name, tensor in tensors.items()}


def _experts(prefix, chance):
    """They are much alike, since in bfloat16 a near tie between two of them goes either way."""
    weights = {f"{prefix}.gate.weight": _matrix(chance, EXPERTS, HIDDEN, 2)}
    weights[f"{prefix}.gate.e_score_correction_bias"] = chance.normal(0, 0.2, EXPERTS)
    shapes = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    for name, shape in shapes.items():
        weights[f"{prefix}.shared_experts.{name}_proj.weight"] = _matrix(chance, *shape)
        common = _matrix(chance, *shape, 0.75)
        for expert in range(EXPERTS):
            own = _matrix(chance, *shape, 0.15)
            weights[f"{prefix}.experts.{expert}.{name}_proj.weight"] = common + own
    return weights


def _save(folder, weights, changes):
    tensors = {name: np.ascontiguousarray(each, np.float32) for name, each in weights.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder
