"""Quantizes a checkpoint by plain rounding, into the files that each format's own tool writes."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

GROUP = 32
# What a static scheme takes each layer's inputs to lie within. The tiny models' mostly do.
LOWEST_INPUT, HIGHEST_INPUT = -5.0, 7.0
INPUT_SCALE = (HIGHEST_INPUT - LOWEST_INPUT) / 255
INPUT_OFFSET = round(-128 - LOWEST_INPUT / INPUT_SCALE)
DESCRIPTION = "quant_model_description.json"
SHARDS = [f"quant_model_weights-0000{number}-of-00002.safetensors" for number in (1, 2)]
# MLA takes kv_b_proj apart, so quantizers leave it as it is.
_MATRIX = re.compile(r"(.*(?<!kv_b)_proj(?:_with_mqa)?)\.weight")


def compressed_tensors(weight_bits, inputs=None, group=None):
    weights = {"num_bits": weight_bits, "type": "int", "symmetric": True, "dynamic": False}
    weights |= {"strategy": "group" if group else "channel", "group_size": group}
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized" if inputs else "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head", r"re:.*\.gate$"],
    }


_INT8 = {"num_bits": 8, "type": "int"}
_BY_TOKEN = _INT8 | {"strategy": "token", "dynamic": True, "symmetric": True}
_STATIC = _INT8 | {"strategy": "tensor", "dynamic": False, "symmetric": False}
_FOUR_BITS = {"bits": 4, "group_size": GROUP}
CONFIGS = {
    "w8a8": compressed_tensors(8, _BY_TOKEN),
    "w8a8-static": compressed_tensors(8, _STATIC),
    "w4a8": compressed_tensors(4, _BY_TOKEN, GROUP),
    "w4a16": compressed_tensors(4, None, GROUP),
    "gptq": _FOUR_BITS | {"quant_method": "gptq", "desc_act": False, "sym": True},
    "awq": _FOUR_BITS | {"quant_method": "awq", "zero_point": True, "version": "gemm"},
}


def quantize(source, folder, scheme):
    """`scheme` is a key of CONFIGS."""
    tensors = {}
    for name, tensor in _copy(source, folder, quantization_config=CONFIGS[scheme]).items():
        if matrix := _MATRIX.fullmatch(name):
            tensors |= {f"{matrix[1]}.{kind}": it for kind, it in _parts(tensor, scheme).items()}
        else:
            tensors[name] = tensor
    _save(tensors, folder / "model.safetensors")
    return folder


def dequantized(source, folder, bits, group=None):
    """A plain checkpoint with the weights that the quantized ones stand for."""
    tensors = _copy(source, folder)
    for name in filter(_MATRIX.fullmatch, tensors):
        values, scales = _rounded(tensors[name], bits, group)
        tensors[name] = values * scales.repeat_interleave(values.shape[1] // scales.shape[1], 1)
    _save(tensors, folder / "model.safetensors")
    return folder


def modelslim(source, folder, dtype, static=r"self_attn"):
    """W8A8 for the layers that `static` finds, and W8A8_DYNAMIC for the others.

    config.json says nothing of it, and the index has a name that vLLM does not look for.
    """
    plain, tensors, types = _copy(source, folder, dtype=dtype), {}, {}
    dtype = getattr(torch, dtype)
    for name, tensor in plain.items():
        if not (matrix := _MATRIX.fullmatch(name)):
            tensors[name], types[name] = tensor.to(dtype), "FLOAT"
            continue
        values, scales = _rounded(tensor, 8)
        parts, is_static = {"weight": values}, re.search(static, name)
        if is_static:
            product = scales.flatten() * INPUT_SCALE
            bias = plain.get(f"{matrix[1]}.bias", 0) / product - values.sum(1) * INPUT_OFFSET
            parts |= {
                "input_scale": torch.tensor([INPUT_SCALE], dtype=dtype),
                "input_offset": torch.tensor([INPUT_OFFSET], dtype=dtype),
                "quant_bias": bias.round().int(),
                # For float16, the kernel takes a float32's bits in an int64.
                "deq_scale": product.view(torch.int).long() if dtype == torch.half else product,
            }
        else:
            parts |= {"weight_scale": scales.to(dtype), "weight_offset": (0 * scales).to(dtype)}
        for kind, part in parts.items():
            tensors[f"{matrix[1]}.{kind}"] = part
            types[f"{matrix[1]}.{kind}"] = "W8A8" if is_static else "W8A8_DYNAMIC"
    about = {"version": "1.0.0", "model_quant_type": "W8A8", "metadata": {}, "group_size": 0}
    (folder / DESCRIPTION).write_text(json.dumps(about | types))
    places = {name: SHARDS["layers.0." not in name] for name in tensors}
    for shard in SHARDS:
        _save({name: tensors[name] for name in places if places[name] == shard}, folder / shard)
    index = folder / "quant_model_weights.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def _copy(source, folder, **config):
    """All but the weights, which it gives."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    stored = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | config))
    return load_file(source / "model.safetensors")


def _save(tensors, file):
    save_file({name: it.contiguous() for name, it in tensors.items()}, file, {"format": "pt"})


def _rounded(matrix, bits, group=None):
    groups = matrix.float().unflatten(1, (-1, group or matrix.shape[1]))
    # bfloat16 holds these scales exactly, as some kernels want them.
    scales = (groups.abs().amax(2) / (2 ** (bits - 1) - 1)).bfloat16().float()
    values = (groups / scales[..., None]).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return values.flatten(1).to(torch.int8), scales


def _packed(values, order=range(8)):
    """Eight of a row's values in each int32."""
    nibbles = (values.long() + 8).unflatten(1, (-1, 8))[..., list(order)]
    return (nibbles << torch.arange(0, 32, 4)).sum(2).int()


def _parts(matrix, scheme):
    values, scales = _rounded(matrix, 8) if "w8" in scheme else _rounded(matrix, 4, GROUP)
    zeros = torch.zeros_like(scales.T, dtype=torch.int8)
    match scheme:
        case "w8a8" | "w4a8":
            return {"weight": values, "weight_scale": scales}
        case "w8a8-static":
            offset, scale = torch.tensor([INPUT_OFFSET]).char(), torch.tensor([INPUT_SCALE])
            return _parts(matrix, "w8a8") | {"input_scale": scale, "input_zero_point": offset}
        case "w4a16":
            shape = torch.tensor(matrix.shape)
            return {"weight_packed": _packed(values), "weight_scale": scales, "weight_shape": shape}
        case "gptq":  # which stores each zero point less one
            parts = {"qweight": _packed(values).T, "qzeros": _packed(zeros - 1)}
            parts["g_idx"] = torch.arange(matrix.shape[1]).int() // GROUP
        case "awq":
            order = 0, 2, 4, 6, 1, 3, 5, 7
            parts = {"qweight": _packed(values.T, order), "qzeros": _packed(zeros)}
    return parts | {"scales": scales.T.half()}
