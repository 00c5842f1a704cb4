"""An adapter that has been read and checked, as bytes."""

from safetensors.torch import load, save

from workers.lora.files import AdapterWeights, LoraMatrices


def pack(adapter: AdapterWeights) -> bytes:
    return save(
        {
            f"{module}.{name}": half.contiguous()
            for module, delta in adapter.deltas.items()
            for name, half in delta._asdict().items()
        }
    )


def unpack(packed: bytes, digest: str) -> AdapterWeights:
    tensors = load(packed)
    modules = sorted(name.removesuffix(".a") for name in tensors if name.endswith(".a"))
    deltas = {name: LoraMatrices(tensors[f"{name}.a"], tensors[f"{name}.b"]) for name in modules}
    return AdapterWeights(digest, max(len(delta.a) for delta in deltas.values()), deltas)
