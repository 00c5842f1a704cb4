"""Writes a bfloat16 Llama checkpoint as GGUF, with F16 or BF16 matrices: FOLDER TYPE FILE.

It leaves out the tokenizer, since every engine is given token ids.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from safetensors import deserialize

Type = gguf.GGMLQuantizationType


def convert(folder: Path, matrix_type: Type, file: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in sorted(deserialize((folder / "model.safetensors").read_bytes())):
        if tensor["dtype"] != "BF16":
            sys.exit(f"{name} is {tensor['dtype']}, and this converts only BF16")
        stored = np.frombuffer(tensor["data"], np.uint8)
        weight = gguf.dequantize(stored, Type.BF16).reshape(tensor["shape"])
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp's RoPE turns neighbours, where the checkpoint's turns a head's two halves.
            weight = weight.reshape(count, 2, -1, weight.shape[1]).swapaxes(1, 2)
            weight = weight.reshape(tensor["shape"])
        kind = matrix_type if weight.ndim == 2 else Type.F32
        target = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(target, gguf.quantize(weight, kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Type[sys.argv[2]], Path(sys.argv[3]))
