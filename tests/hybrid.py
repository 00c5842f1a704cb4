"""Tiny random hybrid models, with their tensors named as on the hub."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.checkpoints import tiny_checkpoint
from tests.reference import Reference

TOLERANCE = 0.3  # of a logit in bfloat16
ARCHITECTURES = {
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}
TEXT = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 192,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "max_position_embeddings": 512,
}
# Each token takes all experts, since bfloat16 would now and then pick others than float32 does.
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
MARKS = {"vision_start": 507, "vision_end": 508, "image": 509, "video": 510}


def hybrid_checkpoint(folder: Path, family: str, **text) -> Path:
    """Its states fade slowly, so that a wrong one changes the output. `text` is for the config."""
    text = TEXT | ({} if family == "qwen3_5" else EXPERTS) | text
    text["num_hidden_layers"] = len(text["layer_types"])
    tiny_checkpoint(folder, "llama", vocab_size=text["vocab_size"])  # for its tokenizer
    config = {"architectures": [ARCHITECTURES[family]], "model_type": family, "dtype": "bfloat16"}
    config |= text if family == "qwen3_next" else _with_vision(family, text)
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    with torch.device("meta"):
        model = (kind := _class_of(folder))(kind.config_class.from_pretrained(folder))
    generator = torch.Generator().manual_seed(list(ARCHITECTURES).index(family))
    tensors = {
        name: _values(name, torch.randn(each.shape, generator=generator)).bfloat16()
        for name, each in model.state_dict().items()
    }
    if family == "qwen3_next":
        tensors = dict(_by_expert(tensors))
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


class HybridReference(Reference):
    def __init__(self, folder):
        self.tolerance = TOLERANCE
        options = {"dtype": torch.float32, "experts_implementation": "eager"}
        self.model = _class_of(folder).from_pretrained(folder, **options).eval()


def _class_of(folder):
    """Not by an Auto class: where vLLM has run, those give its configs for these models."""
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name)


def _with_vision(family, text):
    pairs = text["head_dim"] // 8  # a quarter of a head is rotated
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
    sections = [(pairs + 2 - axis) // 3 for axis in range(3)]
    rope |= {"mrope_interleaved": True, "mrope_section": sections}
    own = {"model_type": f"{family}_text", "rope_parameters": rope, "mamba_ssm_dtype": "float32"}
    vision = VISION | {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 16}
    return {
        "text_config": text | own,
        "vision_config": vision | {"deepstack_visual_indexes": []},
        **{f"{name}_token_id": id_ for name, id_ in MARKS.items()},
    }


def _values(name, noise):
    if name.endswith("A_log"):
        return noise / 2 - 4
    if name.endswith("conv1d.weight"):
        return noise / 2
    if "embed" in name and noise.ndim == 2:
        return noise
    if noise.ndim > 1:
        inputs = noise[0].numel() if noise.ndim > 3 else noise.shape[-1]
        return noise * (2 if "lm_head" in name else 1) / inputs**0.5
    # The language model's other norms add the 1 themselves.
    is_scale = name.endswith("weight") and ("linear_attn" in name or "visual" in name)
    return noise / 5 + is_scale


def _by_expert(tensors):
    for name, tensor in tensors.items():
        block, is_stacked, kind = name.partition(".experts.")
        if not is_stacked:
            yield name, tensor
            continue
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for index, expert in enumerate(tensor):
            for part, values in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{block}.experts.{index}.{part}.weight", values.clone()
