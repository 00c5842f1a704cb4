"""Checkpoints in the shapes of real models, with random weights, so that nothing is downloaded."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, Qwen3Config

QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": dict(zip(SIZES, (2, 256, 512, 8), strict=True)) | {"vocab_size": 2048},
    "0.6b": dict(zip(SIZES, (28, 1024, 3072, 16), strict=True)) | {"tie_word_embeddings": True},
    "8b": dict(zip(SIZES, (36, 4096, 12288, 32), strict=True)),
}
INDEX = "model.safetensors.index.json"
SHARD_WEIGHTS, WRITERS = 1 << 28, 4

Sizes = dict[str, torch.Size]


def config(shape: str) -> Qwen3Config:
    return Qwen3Config(**QWEN3 | SHAPES[shape])


def tensor_sizes(shape: str) -> Sizes:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config(shape))
    return {name: tensor.shape for name, tensor in model.named_parameters()}


def checkpoint(shape: str, folder: Path) -> Path:
    """One that is already there is kept. Its index is written last, and marks it as whole."""
    if (folder / INDEX).exists():
        return folder
    config(shape).save_pretrained(folder)
    _write_tokenizer(config(shape).vocab_size, folder)
    shards = list(_shards(tensor_sizes(shape)))
    files = [folder / f"model-{number:03}.safetensors" for number in range(len(shards))]
    with ThreadPoolExecutor(WRITERS) as pool:
        list(pool.map(_write_shard, shards, files, range(len(shards))))
    homes = {name: file.name for shard, file in zip(shards, files, strict=True) for name in shard}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return folder


def _shards(sizes: Sizes) -> Iterator[Sizes]:
    shard: Sizes = {}
    for name, size in sizes.items():
        if sum(each.numel() for each in shard.values()) >= SHARD_WEIGHTS:
            yield shard
            shard = {}
        shard[name] = size
    yield shard


def _write_shard(shard: Sizes, file: Path, seed: int) -> None:
    random, tensors = torch.Generator().manual_seed(seed), {}
    for name, size in shard.items():
        tensors[name] = torch.ones(size, dtype=torch.bfloat16)
        if len(size) == 2:
            # Keeps the activations' scale from layer to layer.
            tensors[name].normal_(0, size[1] ** -0.5, generator=random)
    save_file(tensors, file, metadata={"format": "pt"})


def _write_tokenizer(vocab_size: int, folder: Path) -> None:
    """Each token is a whole word, so no server holds one back as part of a character."""
    words = {f"Ġt{id_}": id_ for id_ in range(vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="Ġt0"))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
