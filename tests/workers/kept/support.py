"""Checkpoints for a weights update, and what a worker holds."""

import shutil

from safetensors.torch import load_file, save_file


def changed(source, folder, change):
    """A copy, in which `change` has edited the dict of tensors."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def retrain(tensors):
    """Every tensor changes, so that any which an update misses shows."""
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.dim():
            tensors[name] = tensor.roll(1, -1).contiguous()


def spoil_the_last_layer(tensors):
    retrain(tensors)
    tensors["model.layers.1.self_attn.o_proj.weight"][3, 5] = float("nan")
