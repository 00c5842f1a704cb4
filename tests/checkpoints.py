"""Models for tests: tiny random ones made on the spot, and one real one."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def smollm2() -> Path:
    patterns = ["*.json", "*.safetensors"]
    return Path(snapshot_download(SMOLLM2, allow_patterns=patterns, ignore_patterns=["*/*"]))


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
    } | config
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(_weights(family, config), folder / "model.safetensors", metadata={"format": "pt"})
    _tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
    return folder


def _weights(family, config):
    random = np.random.default_rng(FAMILIES.index(family))
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    attention_bias = family in ("llama", "qwen3") and config.get("attention_bias", False)
    mlp_bias = family == "llama" and config.get("mlp_bias", False)
    weights = {}

    def linear(name, outputs, inputs, bias=False, gain=1.0):
        weights[f"{name}.weight"] = random.normal(0, gain / inputs**0.5, (outputs, inputs))
        if bias:
            weights[f"{name}.bias"] = random.normal(0, 0.2, outputs)

    def norm(name, size):
        weights[f"{name}.weight"] = random.normal(1, 0.2, size)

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
        if family == "qwen3":
            norm(f"{layer}.self_attn.q_norm", head)
            norm(f"{layer}.self_attn.k_norm", head)
        linear(f"{layer}.mlp.gate_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.up_proj", inner, hidden, mlp_bias)
        linear(f"{layer}.mlp.down_proj", hidden, inner, mlp_bias, gain=2)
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
