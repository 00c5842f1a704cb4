"""The paged attention that cuda and npu bring with them, for one query in each row."""

import importlib
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from stepring.v1.worker_pb2 import Spec
from workers.backends.torch.attention import Attention
from workers.backends.torch.batch import Batch
from workers.backends.torch.kv_cache import store
from workers.platform.tensors import upload
from workers.sequence import Row


class PagedMetadata(NamedTuple):
    """The keys that each row sees, its own included."""

    tables: Tensor  # int32 (rows, blocks)
    lengths: Tensor  # int32
    host_lengths: list[int]
    starts: Tensor  # int32: 0 to the number of rows


class PagedKernel(ABC):
    name: ClassVar[str]
    block_size: ClassVar[int]  # the default where this kernel runs
    keeps_apart: ClassVar[bool] = False  # as in KvShape

    def __init__(self, attention: Attention) -> None:
        self.attention, self._kv, self._scale = attention, attention.kv, attention.scale

    @abstractmethod
    def needs(self, has_window: bool) -> str | None:
        """What it lacks here, if anything."""

    def takes(self, rows: list[Row], size: int, device_blocks: int) -> bool:
        """Whether it runs these decoding rows, padded to `size`."""
        return True

    @abstractmethod
    def __call__(
        self, queries: Tensor, cache: Tensor, metadata: PagedMetadata, window: int | None
    ) -> Tensor:
        """From (rows, heads, size) to (rows, heads * size)."""


class FlashAttention(PagedKernel):
    """The operator behind torch.nn.attention.varlen, whose wrapper costs a kernel more."""

    name = "FlashAttention"
    block_size = 256

    def needs(self, has_window: bool) -> str | None:
        kv, schema = self._kv, torch.ops.aten._flash_attention_forward.default._schema
        if all(argument.name != "block_table" for argument in schema.arguments):
            return f"a torch that gives it block tables, as 2.13 does, and not {torch.__version__}"
        if torch.cuda.get_device_capability(self.attention.device) < (8, 0):
            return "a GPU of compute capability 8.0 or more"
        if kv.head_size % 8 or kv.head_size > 256:
            return "a head size that is a multiple of 8, up to 256"
        return "a --block-size that is a multiple of 256" if kv.block_size % 256 else None

    def __call__(
        self, queries: Tensor, cache: Tensor, metadata: PagedMetadata, window: int | None
    ) -> Tensor:
        size = self._kv.block_size
        keys, values = cache.view(-1, size, *cache.shape[1:]).chunk(2, dim=2)
        output: Tensor = torch.ops.aten._flash_attention_forward.default(
            queries.contiguous(),
            keys,
            values,
            metadata.starts,
            metadata.starts,  # required for the keys too, where the tables and lengths overrule it
            max_q=1,
            max_k=metadata.tables.shape[1] * size,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=self._scale,
            window_size_left=window - 1 if window else -1,
            window_size_right=0 if window else -1,
            seqused_k=metadata.lengths,
            block_table=metadata.tables,
        )[0]
        return output.flatten(1)


class FusedInferAttention(PagedKernel):
    name = "torch_npu's fused infer attention"
    block_size = 128
    keeps_apart = True  # it takes only contiguous tensors

    def needs(self, has_window: bool) -> str | None:
        if has_window:  # it ignores `pre_tokens` for a single query
            return "a --max-model-len within the model's sliding window"
        if self._kv.block_size % 16 or self._kv.block_size > 512:
            return "a --block-size that is a multiple of 16, up to 512"
        return None

    def takes(self, rows: list[Row], size: int, device_blocks: int) -> bool:
        """By its manual, rows may not name more blocks than there are, as shared ones can."""
        return (
            size + sum(row.sequence.computed // self._kv.block_size for row in rows)
            <= device_blocks
        )

    def __call__(
        self, queries: Tensor, cache: Tensor, metadata: PagedMetadata, window: int | None
    ) -> Tensor:
        kv, (rows, heads, size) = self._kv, queries.shape
        keys, values = cache.view(2, -1, kv.block_size, kv.kv_heads * size)
        output: Tensor = importlib.import_module("torch_npu").npu_fused_infer_attention_score(
            queries.contiguous().view(rows, 1, -1),
            keys,
            values,
            actual_seq_lengths_kv=metadata.host_lengths,
            block_table=metadata.tables,
            num_heads=heads,
            scale=self._scale,
            input_layout="BSH",
            num_key_value_heads=kv.kv_heads,
            block_size=kv.block_size,
        )[0]
        return output.view(rows, -1)


class PagedBatch(Batch):
    """One token for each row, in tensors that stay where they are from one `fill` to the next."""

    def __init__(self, kernel: PagedKernel, size: int, blocks: int, spare_block: int) -> None:
        self._kernel, self._spare_block = kernel, spare_block
        self._heads, device = kernel.attention.heads, kernel.attention.device
        self._per_block = kernel.attention.kv.slots
        self._inputs = torch.zeros(3, size, dtype=torch.int64, device=device)
        self.token_ids, self.positions, self._slot_mapping = self._inputs
        starts = torch.arange(size + 1, dtype=torch.int32, device=device)
        self.metadata = PagedMetadata(
            starts.new_zeros(size, blocks), starts.new_zeros(size), [], starts
        )
        self._rows = 0

    @classmethod
    def of(cls, rows: list[Row], kernel: PagedKernel, spare_block: int) -> Self:
        blocks = max(row.sequence.computed for row in rows) // kernel.attention.kv.block_size + 1
        return cls(kernel, len(rows), blocks, spare_block).fill(rows)

    def fill(self, rows: list[Row]) -> Self:
        """The rows that are left over compute the first token of the spare block."""
        size, device = self._kernel.attention.kv.block_size, self._kernel.attention.device
        self._rows = len(rows)
        inputs = np.zeros(self._inputs.shape, np.int64)
        token_ids, positions, slots = inputs
        token_ids[: len(rows)] = [row.sequence.token_ids[row.sequence.computed] for row in rows]
        positions[: len(rows)] = [row.sequence.computed for row in rows]
        tables = np.full((len(positions), positions.max() // size + 1), self._spare_block)
        for table, row in zip(tables, rows, strict=False):
            block_ids = row.sequence.block_ids[: len(table)]
            table[: len(block_ids)] = block_ids
        slots[:] = tables[np.arange(len(tables)), positions // size] * size + positions % size
        self._inputs.copy_(upload(inputs, device))
        self.metadata.tables[:, : tables.shape[1]] = upload(tables, device, np.int32)
        self.metadata.lengths.copy_(self.positions + 1)
        self.metadata.host_lengths[:] = (positions + 1).tolist()
        return self

    def attend(self, qkv: Tensor, window: int | None, cache: Tensor) -> Tensor:
        store(cache, self._slot_mapping, qkv[:, self._heads :])
        return self._kernel(qkv[:, : self._heads], cache, self.metadata, window)

    def sampling_rows(self, hidden: Tensor) -> Tensor:
        return hidden[: self._rows]


def kernel_for(spec: Spec) -> type[PagedKernel] | None:
    """Both take only 16-bit numbers, and a sequence's keys all on one rank."""
    if spec.device == "cpu" or spec.dtype == "float32" or spec.cp > 1 or spec.sp > 1:
        return None
    return FusedInferAttention if spec.device == "npu" else FlashAttention
