"""Takes layers and heads of tokens out of blocks, and puts them into blocks of another layout."""

import torch
from torch import Tensor

from stepring.v1.executor_pb2 import KvInfo
from workers.transfer.plan import pools_of

ORDER = ("token", "layer", "kv", "head", "dim")


def gather(
    blocks: Tensor, kv: KvInfo, first_block: int, tokens: range, layers: range, heads: range
) -> Tensor:
    """`blocks` are a sequence's from `first_block` on, as `read_blocks` gives them."""
    view, places = _locate(blocks, kv, first_block, tokens, layers, heads)
    return view[places].contiguous().view(torch.uint8).flatten()


def scatter(
    piece: Tensor,
    blocks: Tensor,
    kv: KvInfo,
    first_block: int,
    tokens: range,
    layers: range,
    heads: range,
) -> None:
    """The inverse of `gather`."""
    view, places = _locate(blocks, kv, first_block, tokens, layers, heads)
    view[places] = piece.view(view.dtype).view(len(tokens), *view.shape[2:])


def pieces(blocks: Tensor, kv: KvInfo, layers: range, heads: range) -> Tensor:
    """A view of these layers and heads in whole blocks, as far as `outer_axes` divide those."""
    layout = kv.layout
    runs = {
        "layer": (layout.layers, layers.start - layout.first_layer, len(layers)),
        "head": (layout.kv_heads, heads.start - layout.first_kv_head, len(heads)),
    }
    for axis, name in enumerate(layout.outer_axes, 1):
        size, start, length = runs[name]
        blocks = torch.unflatten(blocks, axis, (size, -1)).narrow(axis, start, length)
    return blocks


def clear_tail(block: Tensor, kv: KvInfo, tokens: int) -> None:
    """Zeroes all but the block's first tokens."""
    slots = len(range(kv.layout.pool, tokens, pools_of(kv.layout)))
    _by_token(block[None], kv)[0, slots:] = 0


def _locate(
    blocks: Tensor, kv: KvInfo, first_block: int, tokens: range, layers: range, heads: range
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    view = _by_token(blocks, kv).narrow(2, layers.start - kv.layout.first_layer, len(layers))
    view = view.narrow(4, heads.start - kv.layout.first_kv_head, len(heads))
    positions = torch.arange(tokens.start, tokens.stop, tokens.step)
    slots = positions % kv.block_size // pools_of(kv.layout)
    return view, (positions // kv.block_size - first_block, slots)


def _by_token(blocks: Tensor, kv: KvInfo) -> Tensor:
    """A view with the axes (block, *ORDER), and an element's bytes after or within those."""
    layout = kv.layout
    axes = ["layer", *layout.axes]
    sizes = {"layer": layout.layers, "kv": 2, "head": layout.kv_heads, "dim": layout.head_dim}
    sizes["token"] = kv.block_size // pools_of(layout)
    if "kv" not in axes:  # a latent
        axes.insert(1, "kv")
        sizes["kv"] = 1
    view = blocks.view(len(blocks), *(sizes[axis] for axis in axes), -1)
    view = view.permute(0, *(1 + axes.index(axis) for axis in ORDER), -1)
    if axes[-1] == "dim":
        view = view.flatten(-2)
    # Indexing copies element by element, so wide ones are several times quicker.
    return view.view(torch.int64) if view.shape[-1] % 8 == 0 else view
