"""Leaves torch without `torch.npu`, which its importers take to mean that there is no NPU."""
