"""Clears the end of a block whose layout only vLLM's kernels know."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.platforms import current_platform

from workers.backends.vllm.blocks import KvBlocks

FILLER = 1  # bytes of it are a small, finite number in every dtype
NZ_TILE_BYTES = 32  # of each token


class TailClearer:
    def __init__(self, model_runner: Any, blocks: KvBlocks, block_size: int) -> None:
        self.works = False  # until `try_out` has shown it
        self._blocks = blocks
        self._block_size = block_size
        self._dtype = model_runner.model_config.dtype
        self._cache_dtype = model_runner.cache_config.cache_dtype
        # Only the cpu's attention has one, and it decides how keys and values are packed.
        self._isa = getattr(model_runner.attn_groups[0][0].get_metadata_builder(), "isa", None)
        self._is_nz = current_platform.device_type == "npu" and all(
            part.dtype == torch.int8 for part in blocks.parts
        )

    def try_out(
        self, block_id: int, write_first_slot: Callable[[], object], lookahead: int = 0
    ) -> None:
        """A shape can mislead, so see which bytes of a block a pass really writes.

        A proposer writes `lookahead` slots more, in layers that follow the model's own.
        """
        filled = torch.full((1, self._blocks.block_bytes), FILLER, dtype=torch.uint8)
        self._blocks.write([block_id], filled)
        write_first_slot()
        written = self._blocks.read([block_id]).cpu() != filled
        self._blocks.write([block_id], torch.zeros_like(filled))
        parts = self._blocks.parts_of(filled[0])
        if self._isa or all(len(part.flatten(0, 1)) == self._block_size for part in parts):
            self.clear(filled[0], min(1 + lookahead, self._block_size))
            is_stray = (written & ~filled.bool()).any()
            self.clear(filled[0], 1)
            kept, first = filled.bool(), parts[0].nbytes
            is_one_slot = int(kept.sum()) * self._block_size == kept.numel()
            self.works = is_one_slot and not (is_stray or (written & ~kept)[0, :first].any())

    def clear(self, block: Tensor, tokens: int) -> None:
        """`block` is on the host, as KvBlocks reads it. Its first `tokens` slots stay."""
        for part in self._blocks.parts_of(block):
            if self._isa:
                self._pack_zeros(part, torch.arange(tokens, self._block_size))
            elif self._is_nz:
                part.view(-1, self._block_size, NZ_TILE_BYTES)[:, tokens:] = 0
            else:
                part.flatten(0, 1)[tokens:].view(torch.uint8).zero_()

    def _pack_zeros(self, part: Tensor, slots: Tensor) -> None:
        _, heads, size, width = part.shape
        keys, values = part.view(1, heads, 2 * size, width // 2).chunk(2, dim=2)
        zeros = torch.zeros(len(slots), heads, width // 2, dtype=self._dtype)
        ops.cpu_attn_reshape_and_cache(
            zeros, zeros, keys, values, slots, self._isa, kv_cache_dtype=self._cache_dtype
        )
