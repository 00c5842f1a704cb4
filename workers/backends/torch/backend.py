"""The Backend interface over the built-in model."""

import json
import math
from pathlib import Path

import torch
from torch import Tensor

from stepring.v1.executor_pb2 import KvInfo, Sampling
from stepring.v1.worker_pb2 import Findings
from workers import device, kernels, memory, sampling
from workers.backends.base import Backend
from workers.backends.torch.attention import Attention
from workers.backends.torch.batch import Batch, KernelBatch
from workers.backends.torch.budget import Budget
from workers.backends.torch.config import ModelConfig, read_config
from workers.backends.torch.cpu_replay import KEPT_TOKENS, MOST_ROWS, CpuReplays
from workers.backends.torch.dispatch import Dispatcher
from workers.backends.torch.kv_cache import KvCache, KvShape
from workers.backends.torch.lora import TorchSlots, choose_slots
from workers.backends.torch.model import Model, Part, activation_bytes, weight_bytes
from workers.backends.torch.pools import PoolAttention, PooledBatch
from workers.backends.torch.shard import Shard, split_heads, unsplittable
from workers.backends.torch.weights import Weights
from workers.errors import ConfigError
from workers.groups import Groups
from workers.sequence import Row, Sampled, Sequence

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DEFAULT_BLOCK_SIZE = 16


class TorchBackend(Backend):
    can_rejoin = True
    lora: TorchSlots
    _cache: KvCache  # from `allocate` on
    _cpu_replays: CpuReplays | None = None

    @classmethod
    def check(cls, findings: Findings) -> None:
        spec, problems = findings.spec, findings.problems
        choose_slots(spec)
        if json.loads(spec.backend_options or "{}").keys() - {"enforce_eager"}:
            problems.append(
                f"the torch backend takes no options, and got {spec.backend_options}. "
                "Remove --backend-options"
            )
        try:
            config = read_config(Path(spec.model_dir))
        except ConfigError as error:
            problems.append(str(error))
            stored = None
        else:
            problems.extend(unsplittable(config, spec))
            stored = config.dtype
        spec.dtype = spec.dtype or (stored if stored and spec.device != "cpu" else "float32")
        if spec.dtype not in DTYPES:
            problems.append(
                f"the torch backend does not support the dtype {spec.dtype}. "
                f"Set --dtype to one of {', '.join(DTYPES)}"
            )

    @torch.inference_mode()
    def load(self) -> KvInfo:
        spec, model_dir, dtype = self.spec, Path(self.spec.model_dir), DTYPES[self.spec.dtype]
        place = self.placement
        self._device = device.select(spec.device, place.device_id, place.local_world_size)
        # First, so that no rank fails while another waits for it, and all measure memory at once.
        self.groups = Groups(spec, place)
        self.groups.connect(spec.rendezvous, self._device)

        self.config = config = read_config(model_dir)
        self._part = part = self._choose_part(config)
        weights = Weights(model_dir, dtype, self._device)
        shard = Shard.of(config, self.groups)
        self._attention = self._make_attention(config, shard, dtype)
        self._windows = set(config.windows)
        self._has_kernels = kernels.serve(self._device, dtype)
        self._dispatcher = Dispatcher(self.groups, self._device)

        budget = self._budget(config, shard)
        self.lora, weights.lora.room = weights.lora, budget.spare
        budget.check_swap(memory.available_host_bytes())
        size = weight_bytes(config, weights, shard, part)
        blocks = budget.blocks(size)  # before loading, or the kernel would answer with SIGKILL
        how = f" on {kernels.launch.isa} kernels" if self._has_kernels else ""
        print(f"loading {memory.format_bytes(size)} of weights for {spec.dtype}{how}", flush=True)
        self._model = Model(config, weights, shard, self.groups, self._dispatcher, part)
        if len(part.layers) == config.num_hidden_layers and (unused := weights.unused):
            print(
                f"warning: config.json has no use for {len(unused)} of the checkpoint's tensors, "
                f"such as {unused[0]}. Check that it belongs to these weights",
                flush=True,
            )
        if spec.device != "cpu":  # its allocator rounds up
            blocks = budget.blocks(max(size, budget.free - device.memory_info(self._device)[0]))
        return self._attention.kv.info(blocks)

    def _choose_part(self, config: ModelConfig) -> Part:
        return Part(range(config.num_hidden_layers))

    def _make_attention(self, config: ModelConfig, shard: Shard, dtype: torch.dtype) -> Attention:
        pools, scale = self.groups.pools.size, config.attention_scale
        block_size = math.ceil((self.spec.block_size or _DEFAULT_BLOCK_SIZE) / pools) * pools
        heads, kv_heads = map(len, shard.heads)
        kv = KvShape(
            len(self._part.layers),
            block_size,
            kv_heads,
            config.head_size,
            dtype,
            first_kv_head=shard.heads.kv.start,
        )
        if pools == 1:
            return Attention(heads, kv, self._device, scale)
        sources = [shard.heads]
        if self.spec.sp > 1:
            sources = split_heads(config.num_attention_heads, config.kv_heads, self.spec.sp)
        return PoolAttention(sources, kv, self.groups, self._device, scale)

    def _budget(self, config: ModelConfig, shard: Shard) -> Budget:
        kv, tokens = self._attention.kv, self.spec.limits.max_step_tokens
        rows = min(self.spec.limits.max_step_sequences, tokens)
        recorded = min(KEPT_TOKENS, rows * rows) if self._has_kernels else 0
        layers = activation_bytes(config, shard, self.groups, tokens + recorded)
        layers += self._attention.scratch_bytes(tokens, rows, self.spec.max_model_len)
        # Logits that come in shards are gathered, and then joined.
        logits = min(self.groups.dp.size, 3) * rows * config.vocab_size * kv.dtype.itemsize
        # A sum, because an allocator may keep what the layers have freed.
        step = layers + logits + sampling.scratch_bytes(rows, config.vocab_size)
        free, total = device.memory_info(self._device)
        workers = self.placement.local_world_size
        return Budget(self.spec, free, total, workers, step, kv.block_bytes, kv.pools)

    @torch.inference_mode()
    def allocate(self, device_blocks: int) -> KvInfo:
        if not hasattr(self, "_cache") or self._cache.spare_block != device_blocks:
            self._cpu_replays = None
            vars(self).pop("_cache", None)  # there is no room for two
            self._cache = KvCache(self._attention.kv, device_blocks, self._device)
            eager = json.loads(self.spec.backend_options or "{}").get("enforce_eager")
            alone = self.groups.dp.size == 1 and not self.config.sparse_layers
            if self._has_kernels and alone and not eager:
                self._cpu_replays = CpuReplays(self._model, self._cache)
        if self.spec.dp > 1:
            self.agree(1)
        self.forward_dummy()
        return self._attention.kv.info(device_blocks)

    def leave(self) -> None:
        self.groups.close()

    @torch.inference_mode()
    def rejoin(self) -> None:
        self.groups.connect(self.spec.rendezvous, self._device)

    @torch.inference_mode()
    def agree(self, tokens: int) -> bool:
        return self._dispatcher.agree(tokens)

    @torch.inference_mode()
    def forward(self, rows: list[Row]) -> Sampled:
        batch = self._make_batch(rows)
        self.lora.begin_pass(rows, batch.own)
        decodes = len(batch.token_ids) == len(rows) <= MOST_ROWS and not self.lora.in_pass
        if self._cpu_replays and decodes and isinstance(batch, KernelBatch):
            hidden = self._cpu_replays.run(batch)
        else:
            hidden = self._model.embed(batch)
            self._model.run_layers(hidden, self._model.turns(batch), batch, self._cache)
        return self._conclude(rows, batch, hidden)

    def _make_batch(self, rows: list[Row]) -> Batch:
        if isinstance(self._attention, PoolAttention):
            return PooledBatch(rows, self._attention, self._windows)
        return (KernelBatch if self._has_kernels else Batch)(rows, self._attention, self._windows)

    def _conclude(self, rows: list[Row], batch: Batch, hidden: Tensor) -> Sampled:
        sequences = [row.sequence for row in rows if row.samples]
        if not sequences:
            return Sampled([])
        return self._sample(self._model.logits(batch.sampling_rows(hidden)), sequences)

    def _sample(self, logits: Tensor, sequences: list[Sequence]) -> Sampled:
        """One rank decides for its DP group, since another's hardware may round differently."""
        group = self.groups.dp
        decides = group.index == 0
        sampled = sampling.sample(logits, sequences) if decides else Sampled([0] * len(sequences))
        if group.size > 1:
            token_ids = torch.tensor(sampled.token_ids, device=self._device)
            sampled.token_ids = group.broadcast(token_ids).tolist()
        return sampled

    def forward_dummy(self) -> None:
        self.forward(self._dummy_rows())

    def _dummy_rows(self) -> list[Row]:
        nobody = Sequence(
            id=0,
            token_ids=[0],
            prompt_length=1,
            computed=0,
            block_ids=[self._cache.spare_block],
            sampling=Sampling(),
            max_length=2,
        )
        return [Row(nobody, 1)]

    def release(self, sequence_ids: list[int]) -> None:
        """This backend keeps nothing about a sequence."""

    def read_blocks(self, block_ids: list[int]) -> Tensor:
        return self._cache.read(block_ids)

    @torch.inference_mode()
    def write_blocks(self, block_ids: list[int], data: Tensor) -> None:
        self._cache.write(block_ids, data)
