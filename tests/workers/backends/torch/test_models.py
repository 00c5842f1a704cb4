"""Every family and option gives transformers' log-probabilities for the whole vocabulary."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from stepring.v1.worker_pb2 import Spec
from tests.checkpoints import FAMILIES, MOE_FAMILIES, smollm2, tiny_checkpoint
from tests.reference import TOLERANCE, Reference
from tests.resolved import model_fields
from tests.workers.backends.torch.driver import dense, edit_config, generate, sequence, start
from workers.backends.torch.config import model_config

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 8.0} | SHORT
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
FIRST_SLIDES = {"layer_types": ["sliding_attention", "full_attention"]}

OPTIONS = {
    **{family: (family, {}) for family in FAMILIES + MOE_FAMILIES},
    "tied": ("llama", {"tie_word_embeddings": True}),
    "attention bias": ("llama", {"attention_bias": True}),
    "qwen3 attention bias": ("qwen3", {"attention_bias": True}),
    "mlp bias": ("llama", {"mlp_bias": True}),
    "biases that mistral lacks": ("mistral", {"attention_bias": True, "mlp_bias": True}),
    "head_dim": ("qwen3", {"head_dim": 48}),
    "one kv head": ("llama", {"num_key_value_heads": 1}),
    "no shared kv heads": ("llama", {"num_key_value_heads": 4}),
    "epsilon": ("qwen3", {"rms_norm_eps": 0.1}),
    "old theta": ("llama", {"rope_theta": 500, "rope_scaling": None}),
    "new theta": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
    "linear": ("llama", {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama3": ("llama", {"rope_scaling": {"rope_type": "llama3"} | LLAMA3 | SHORT}),
    "yarn": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e6}}),
    "yarn, bare": ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
    "yarn, no factor": ("qwen2", {"rope_scaling": YARN | {"factor": None}}),
    "yarn, mscale": ("llama", {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
    "yarn, tuned": (
        "llama",
        {"rope_scaling": YARN | {"attention_factor": 0.9, "beta_fast": 4.0, "truncate": False}},
    ),
    "window": ("mistral", {"sliding_window": 9}),
    "window of one": ("mistral", {"sliding_window": 1}),
    "no window": ("mistral", {"sliding_window": None}),
    "unused window": ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    "max_window_layers": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "layer_types": ("qwen3", SLIDING | FIRST_SLIDES),
    "mistral layer_types": ("mistral", {"sliding_window": 9} | FIRST_SLIDES),
    "granite, tied and biased": (
        "granitemoe",
        {"tie_word_embeddings": True, "attention_bias": True},
    ),
    "multipliers that llama lacks": ("llama", {"residual_multiplier": 0.5, "logits_scaling": 2}),
    "mixtral window": ("mixtral", {"sliding_window": 9}),
    "what mixtral lacks": ("mixtral", {"norm_topk_prob": False, "attention_bias": True}),
    "one expert a token": ("mixtral", {"num_experts_per_tok": 1}),
    "raw gates": ("qwen3_moe", {"norm_topk_prob": False}),
    "mlp_only_layers": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "decoder_sparse_step": ("qwen3_moe", {"decoder_sparse_step": 2, "attention_bias": True}),
    "a window on every layer": ("qwen3_moe", SLIDING | {"max_window_layers": 28}),
}


def assert_matches(folder, backend, lengths=(1, 7, 16, 33, 90), tolerance=TOLERANCE, chunks=40):
    """Runs a ragged batch in scattered blocks, with chunks and decodes mixed."""
    rng = random.Random(0)
    blocks = rng.sample(range(128), 128)
    sequences = []
    for id, length in enumerate(lengths):
        table = [blocks.pop() for _ in range((length + 4) // (backend.spec.block_size or 16) + 1)]
        sequences.append(sequence(rng.choices(range(512), k=length), table, id, logprobs=512))
    logprobs = generate(backend, sequences, 4, lambda: rng.randint(1, chunks))
    reference = Reference(folder)
    for s in sequences:
        expected = reference.logits(s.token_ids[:-1])[-4:].log_softmax(dim=1)
        torch.testing.assert_close(dense(logprobs[s.id]), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("family", "config"), OPTIONS.values(), ids=OPTIONS)
def test_option(tmp_path, family, config):
    assert_matches(tmp_path, start(tiny_checkpoint(tmp_path, family, **config)))


@pytest.mark.parametrize("window", [None, 50])
def test_chunks_longer_than_a_tile(tmp_path, window):
    tiny_checkpoint(tmp_path, "mistral", sliding_window=window)
    assert_matches(tmp_path, start(tmp_path), lengths=(500, 3, 300, 257), chunks=2**31)


@pytest.mark.parametrize("block_size", [3, 128])
def test_block_size(tmp_path, block_size):
    tiny_checkpoint(tmp_path, "mistral", sliding_window=20)
    assert_matches(tmp_path, start(tmp_path, block_size=block_size))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.5), ("float16", 0.06)])
def test_half_precision(tmp_path, dtype, tolerance):
    tiny_checkpoint(tmp_path, "qwen3")
    assert_matches(tmp_path, start(tmp_path, dtype=dtype), tolerance=tolerance)


def test_sharded_bfloat16_files_as_transformers_saves_them(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "qwen2", tie_word_embeddings=True)
    Reference(source).model.bfloat16().save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert_matches(tmp_path, start(tmp_path))


@pytest.mark.parametrize("as_on_the_hub", [True, False])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_experts_as_transformers_saves_them(tmp_path, family, as_on_the_hub):
    model = Reference(tiny_checkpoint(tmp_path / "source", family)).model
    model.save_pretrained(tmp_path, save_original_format=as_on_the_hub)
    names = load_file(tmp_path / "model.safetensors")
    renamed = any(name.endswith("gate_up_proj") for name in names)
    assert renamed != as_on_the_hub or family == "granitemoe"  # whose names 5.5 still keeps
    assert_matches(tmp_path, start(tmp_path))


def test_tied_weights_stored_as_the_head(tmp_path):
    path = tiny_checkpoint(tmp_path, "llama", tie_word_embeddings=True) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, path, metadata={"format": "pt"})
    assert_matches(tmp_path, start(tmp_path))


def test_a_stored_head_wins_over_tying(tmp_path):
    edit_config(tiny_checkpoint(tmp_path, "llama"), tie_word_embeddings=True)
    assert_matches(tmp_path, start(tmp_path))


def read_config(folder):
    return model_config(Spec(**model_fields(folder)))


@pytest.mark.parametrize("family", FAMILIES + MOE_FAMILIES)
def test_absent_keys_have_transformers_defaults(tmp_path, family):
    bare = {"model_type": family, "num_attention_heads": 64}
    if family.startswith("qwen"):
        bare["use_sliding_window"] = True
    (tmp_path / "config.json").write_text(json.dumps(bare))
    ours, theirs = read_config(tmp_path), AutoConfig.from_pretrained(tmp_path)
    shared = "vocab_size hidden_size intermediate_size rms_norm_eps tie_word_embeddings"
    shared += " num_hidden_layers num_local_experts num_experts_per_tok moe_intermediate_size"
    shared += " norm_topk_prob decoder_sparse_step embedding_multiplier attention_multiplier"
    shared += " residual_multiplier logits_scaling"
    for key in shared.split():
        assert getattr(ours, key) == getattr(theirs, key, getattr(ours, key)), key
    assert ours.kv_heads == theirs.num_key_value_heads
    assert ours.head_size == (getattr(theirs, "head_dim", None) or theirs.hidden_size // 64)
    assert ours.rope_parameters.rope_theta == theirs.rope_parameters["rope_theta"]
    assert ours.rope_parameters.max_position_embeddings == theirs.max_position_embeddings
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * len(ours.windows)
    window = getattr(theirs, "sliding_window", None)
    assert ours.windows == [window if kind == "sliding_attention" else None for kind in kinds]


def test_config_with_a_bom(tmp_path):
    path = tiny_checkpoint(tmp_path, "llama") / "config.json"
    plain = read_config(tmp_path)
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert read_config(tmp_path) == plain


def test_smollm2():
    folder = smollm2()
    prompts = [[504, 3575, 282, 4649, 314], list(range(1000, 1021))]
    sequences = [sequence(prompts[0], [5]), sequence(prompts[1], [9, 2], id=1)]
    generate(start(folder), sequences, 8, lambda: 13)
    reference = Reference(folder)
    assert sequences[0].token_ids[5:] == reference.greedy(prompts[0], 8)
    reference.assert_greedy(prompts[1], sequences[1].token_ids[21:])
