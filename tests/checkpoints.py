"""Models for tests: tiny random ones made on the spot, and one real one."""

import json
from functools import cache
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM_REVISION = "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_REVISION = "0da7a48b0276d500ce5922fd2b33944091fc6c09"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
MOE_FAMILIES = ("granitemoe", "mixtral", "qwen3_moe")

_MOE_CONFIGS = {
    "granitemoe": {
        "architectures": ["GraniteMoeForCausalLM"],
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 1.5,
        "attention_multiplier": 0.15,
        "residual_multiplier": 0.7,
        "logits_scaling": 1.25,
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
}


def smollm2() -> Path:
    return _download(SMOLLM2, SMOLLM2_REVISION)


def smolvlm() -> Path:
    return _download(SMOLVLM, SMOLVLM_REVISION)


def granite() -> Path:
    return _download(GRANITE, GRANITE_REVISION)


@cache
def _download(name, revision):
    files = {"allow_patterns": ["*.json", "*.safetensors"], "ignore_patterns": ["*/*"]}
    return Path(snapshot_download(name, revision=revision, **files))


def tiny_checkpoint(folder: Path, family: str, **config) -> Path:
    """Writes a model whose greedy output varies with its context. `config` goes in config.json."""
    config = {
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": None,
        "dtype": "float32",
        **_MOE_CONFIGS.get(family, {}),
    } | config
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(_weights(family, config), folder / "model.safetensors", metadata={"format": "pt"})
    _tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
    # Or transformers would fit the family's own pre-tokenizer to the vocabulary.
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    return folder


def _weights(family, config):
    random = np.random.default_rng((FAMILIES + MOE_FAMILIES).index(family))
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    attention_bias = family not in ("mistral", "mixtral", "qwen2") and config.get(
        "attention_bias", False
    )
    mlp_bias = family == "llama" and config.get("mlp_bias", False)
    weights = {}

    def linear(name, outputs, inputs, bias=False, gain=1.0):
        weights[f"{name}.weight"] = random.normal(0, gain / inputs**0.5, (outputs, inputs))
        if bias:
            weights[f"{name}.bias"] = random.normal(0, 0.2, outputs)

    def norm(name, size):
        weights[f"{name}.weight"] = random.normal(1, 0.2, size)

    def mlp(name, width, gate="gate_proj", up="up_proj", down="down_proj"):
        linear(f"{name}.{gate}", width, hidden, mlp_bias)
        linear(f"{name}.{up}", width, hidden, mlp_bias)
        linear(f"{name}.{down}", hidden, width, mlp_bias, gain=2)

    def experts(layer):
        """Under the names that each family has on the hub."""
        count = config.get("num_experts") or config["num_local_experts"]
        block = f"{layer}.mlp" if family == "qwen3_moe" else f"{layer}.block_sparse_moe"
        router = "router.layer" if family == "granitemoe" else "gate"
        linear(f"{block}.{router}", count, hidden, gain=2)
        if family == "granitemoe":
            for name, shape in ("input", (2 * inner, hidden)), ("output", (hidden, inner)):
                stacked = random.normal(0, 1.3 / shape[1] ** 0.5, (count, *shape))
                weights[f"{block}.{name}_linear.weight"] = stacked
        elif family == "mixtral":
            for expert in range(count):
                mlp(f"{block}.experts.{expert}", inner, "w1", "w3", "w2")
        else:
            for expert in range(count):
                mlp(f"{block}.experts.{expert}", config["moe_intermediate_size"])

    linear("model.embed_tokens", config["vocab_size"], hidden, gain=2)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        # The gain sharpens attention, so that a wrong key or position changes the output.
        for name, size in ("q", queries), ("k", keys), ("v", keys):
            bias = attention_bias or family == "qwen2"
            linear(f"{layer}.self_attn.{name}_proj", size, hidden, bias, gain=1.4)
        linear(f"{layer}.self_attn.o_proj", hidden, queries, attention_bias)
        if family in ("qwen3", "qwen3_moe"):
            norm(f"{layer}.self_attn.q_norm", head)
            norm(f"{layer}.self_attn.k_norm", head)
        off_step = (index + 1) % config.get("decoder_sparse_step", 1)
        if family in FAMILIES or off_step or index in config.get("mlp_only_layers", ()):
            mlp(f"{layer}.mlp", inner)
        else:
            experts(layer)
    norm("model.norm", hidden)
    if not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], hidden, gain=2)
    return {name: tensor.astype(np.float32) for name, tensor in weights.items()}


def _tokenizer(vocab_size):
    """One token for each byte. The ids above those decode to short words."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġw{index}" for index in range(len(tokens), vocab_size)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
