"""The Backend interface over the built-in model."""

import json
import math
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from stepring.v1.executor_pb2 import KvInfo
from stepring.v1.worker_pb2 import Findings
from workers import kernels, sampling
from workers.backends.base import Backend
from workers.backends.torch import checks, experts, self_test
from workers.backends.torch.attention import Attention
from workers.backends.torch.batch import Batch
from workers.backends.torch.config import ModelConfig, model_config
from workers.backends.torch.context_parallel import ContextParallelAttention, ContextParallelBatch
from workers.backends.torch.cpu_graphs import KEPT_TOKENS, CpuGraph
from workers.backends.torch.dispatch import TokenDispatcher
from workers.backends.torch.graphs import GRAPH_BYTES, DecodeGraphs, graph_sizes
from workers.backends.torch.kernel_batch import KernelBatch
from workers.backends.torch.kv_cache import KvCache, KvShape
from workers.backends.torch.lora import TorchLoraSlots
from workers.backends.torch.memory_plan import MemoryPlan, activation_bytes, weight_bytes
from workers.backends.torch.model import Model, Part
from workers.backends.torch.paged import PagedBatch, PagedKernel, kernel_for
from workers.backends.torch.shard import Shard, split_heads
from workers.backends.torch.weights import Weights
from workers.distributed.groups import Groups
from workers.kept import KeptMemory
from workers.platform import device, memory
from workers.platform.graphs import PASSES_BEFORE_CAPTURE, copies_for
from workers.platform.tensors import upload
from workers.sampling.feedback import Feedback
from workers.sampling.pending import Pending
from workers.sequence import Drafts, Row, Sequence, drafts_of, dummy_row, most_draws

_DEFAULT_BLOCK_SIZE = 16


class TorchBackend(Backend):
    can_rejoin = True
    lora: TorchLoraSlots
    _cache: KvCache  # from `allocate` on
    _sampler: sampling.Sampler | None = None  # on the rank that samples for its DP group
    _logits: Tensor | None = None  # from `forward` until `sample`
    _hidden: tuple[Batch, Tensor] | None = None  # likewise
    _drafts: Drafts | None = None  # likewise, if any row has one
    _paged: PagedKernel | None = None
    _graphs: CpuGraph | DecodeGraphs | None = None

    @classmethod
    def check(cls, findings: Findings) -> None:
        checks.check(findings)

    @torch.inference_mode()
    def load(self) -> KvInfo:
        spec, place, dtype = self.spec, self.placement, checks.DTYPES[self.spec.dtype]
        self.device = device.select(spec.device, place.device_id, place.local_world_size)
        self._memory = kept = KeptMemory(spec, place.store, self.device)
        # First, so that no rank fails while another waits for it, and all measure memory at once.
        self.groups = Groups(spec, place)
        self.groups.connect(spec.rendezvous, self.device)

        self.config = config = model_config(spec)
        self._part, self._shard = self._choose_part(config), Shard.of(config, self.groups)
        self._weights = weights = self._open_weights(Path(spec.model_dir))
        self._attention = self._make_attention(config, self._shard, dtype)
        self._windows = set(config.windows)
        self._has_kernels = kernels.supports(self.device, dtype)
        self._dispatcher = TokenDispatcher(self.groups)

        if kept.weights.found:
            self._model = self._build(weights)
        else:
            self._load_from_files(weights)
        self._load_others()
        kept.weights.seal()
        self.lora, weights.lora.room = weights.lora, kept.facts["lora_room"]
        return self._attention.kv.info(kept.facts["blocks"])

    def _load_from_files(self, weights: Weights) -> None:
        spec, config, kept = self.spec, self.config, self._memory
        plan = None if kept.facts else self._plan_memory(config, self._shard)
        size = weight_bytes(config, weights, self._shard, self._part)
        if plan:
            plan.check_swap(memory.available_host_bytes())
            plan.blocks(size)  # before loading, or the kernel would answer with SIGKILL
        how = f" on {kernels.launch.isa} kernels" if self._has_kernels else ""
        print(f"loading {memory.format_bytes(size)} of weights for {spec.dtype}{how}", flush=True)
        kept.weights.reserve(size)
        self._model = self._build(weights)
        if len(self._part.layers) == config.num_hidden_layers and (unused := weights.unused):
            print(
                f"warning: config.json has no use for {len(unused)} of the checkpoint's tensors, "
                f"such as {unused[0]}. Check that it belongs to these weights",
                flush=True,
            )
        weights.close()
        if plan:
            if spec.device != "cpu":  # its allocator rounds up
                size = max(size, plan.free - device.memory_info(self.device)[0])
            kept.remember(blocks=plan.blocks(size), lora_room=plan.spare)

    def _load_others(self) -> None:
        """Further models, whose weights are kept with this one's."""

    def _open_weights(self, model_dir: Path, prefix: str = "") -> Weights:
        dtype = checks.DTYPES[self.spec.dtype]
        return Weights(model_dir, dtype, self.device, self._memory.weights, prefix)

    def _build(self, weights: Weights) -> Model:
        return Model(self.config, weights, self._shard, self.groups, self._dispatcher, self._part)

    def check_weights(self, model_dir: Path) -> None:
        self._weights.check_fit(model_dir)

    @torch.inference_mode()
    def update_weights(self, model_dir: Path, version: int) -> None:
        """Another model, built over the same memory, leaves its weights to this one."""
        self.check_weights(model_dir)
        with self._memory.weights.replacing(version):
            self._build(self._open_weights(model_dir))

    def settle_weights(self, version: int) -> None:
        self._memory.weights.settle(version)

    def _choose_part(self, config: ModelConfig) -> Part:
        return Part(range(config.num_hidden_layers))

    def _make_attention(self, config: ModelConfig, shard: Shard, dtype: torch.dtype) -> Attention:
        pools, scale = self.groups.kv_pools.size, config.attention_scale
        paged = kernel_for(self.spec)
        # The sides of a layerwise pair need one block size, and may have different devices.
        usual = (
            paged.block_size if paged and not self.spec.HasField("split") else _DEFAULT_BLOCK_SIZE
        )
        block_size = math.ceil((self.spec.block_size or usual) / pools) * pools
        heads, kv_heads = map(len, shard.heads)
        kv = KvShape(
            len(self._choose_part(config).layers),
            block_size,
            kv_heads,
            config.head_size,
            dtype,
            first_kv_head=shard.heads.kv.start,
            apart=bool(paged and paged.keeps_apart),
        )
        if pools == 1:
            return Attention(heads, kv, self.device, scale)
        sources = [shard.heads]
        if self.spec.sp > 1:
            sources = split_heads(config.num_attention_heads, config.kv_heads, self.spec.sp)
        return ContextParallelAttention(sources, kv, self.groups, self.device, scale)

    def _plan_memory(self, config: ModelConfig, shard: Shard) -> MemoryPlan:
        kv, tokens = self._attention.kv, self.spec.limits.max_step_tokens
        rows = min(self.spec.limits.max_step_sequences, tokens)
        captured = KEPT_TOKENS if self._has_kernels else 0
        layers = activation_bytes(config, shard, self.groups, tokens + captured)
        layers += self._attention.scratch_bytes(tokens, rows, self.spec.max_model_len)
        itemsize = kernels.activation_dtype(self.device, kv.dtype).itemsize
        # Logits that come in shards are gathered, and then joined.
        logits = min(self.groups.dp.size, 3) * most_draws(self.spec) * config.vocab_size * itemsize
        # A sum, because an allocator may keep what the layers have freed.
        step = layers + logits + sampling.scratch_bytes(rows, config.vocab_size)
        if self.spec.device != "cpu":
            step += experts.fused_experts_bytes(config, shard)
        if sizes := self._graph_sizes() * copies_for(self.spec):
            # Their pool, which no other pass can use.
            step += activation_bytes(config, shard, self.groups, sum(sizes))
            step += experts.fused_experts_bytes(config, shard) + len(sizes) * GRAPH_BYTES
        free, total = device.memory_info(self.device)
        workers = self.placement.local_world_size
        return MemoryPlan(self.spec, free, total, workers, step, kv.block_bytes, kv.pools)

    def _may_use_graphs(self) -> bool:
        """Not if the shapes depend on other DP groups, or a pass is cut into stages."""
        eager = json.loads(self.spec.backend_options or "{}").get("enforce_eager")
        return not (eager or self.spec.dp > 1 or self.spec.HasField("split"))

    def _graph_sizes(self) -> list[int]:
        if not (kernel_for(self.spec) and self._may_use_graphs()):
            return []
        rows = min(self.spec.limits.max_step_sequences, self.spec.limits.max_step_tokens)
        return graph_sizes(min(rows, experts.FEW_TOKENS) if self.config.sparse_layers else rows)

    @torch.inference_mode()
    def allocate(self, device_blocks: int) -> KvInfo:
        self._drop_graphs()
        kept, self._passes = self._memory, 0
        self.kv_found = hasattr(self, "_cache") and self._cache.spare_block == device_blocks
        if not self.kv_found:
            vars(self).pop("_cache", None)  # there is no room for two
            self._cache = KvCache(self._attention.kv, device_blocks, self.device, kept)
            self.kv_found = self._cache.found
        self.spare_block = self._cache.spare_block
        hurries = bool(self.groups.mesh.all_gather(upload([kept.may_hurry], self.device)).all())
        alone = self.groups.dp.size == 1 and not self.config.sparse_layers
        if self._has_kernels and alone and self._may_use_graphs():
            self._graphs = CpuGraph(self._model, self._cache, self.spec.max_model_len)
        elif paged := kernel_for(self.spec):
            start = self._resume_fast_decode if hurries else self._try_fast_decode
            print(start(paged(self._attention)), flush=True)
        if self._part.has_ends and self.groups.dp.index == 0:
            self._sampler = sampling.start_sampler(self.spec, self.device, self.config.vocab_size)
        if not hurries:
            if self.spec.dp > 1:
                self.sync_dp(1)
            self.forward_dummy()
            device.synchronize(self.spec.device)
            kept.remember(warmed_up=True, paged=bool(self._paged), graphs=bool(self._graphs))
        return self._attention.kv.info(device_blocks)

    def _try_fast_decode(self, paged: PagedKernel) -> str:
        """Keeps what gives the right results on every rank's device. Returns a line for the log."""
        self._paged, self.lora.in_pass, longest = None, [], self.spec.max_model_len
        fails = partial(self_test.run_on_all_ranks, self.groups.mesh, self.device)
        has_window = any(window and window < longest for window in self._windows)
        graphs = DecodeGraphs(self._model, self._cache, paged, self._graph_sizes(), self.spec)
        check = partial(self_test.check_kernel, paged, has_window)
        if failure := fails(check) or fails(partial(graphs.warm_up, self.config.vocab_size)):
            return f"warning: decode runs without {paged.name} and graphs: {failure}"
        self._paged = paged
        if not graphs.batches:
            return f"decode uses {paged.name}, and no graphs"
        self._graphs = graphs
        if failure := fails(graphs.capture) or fails(graphs.compare):
            self._drop_graphs()
            return f"warning: decode uses {paged.name}, but no graphs: {failure}"
        return f"decode uses {paged.name}, and graphs up to {max(graphs.batches)} rows"

    def _resume_fast_decode(self, paged: PagedKernel) -> str:
        """With what passed the tests before."""
        facts, sizes = self._memory.facts, self._graph_sizes()
        self._paged = paged if facts["paged"] else None
        if not facts["graphs"]:
            return "decode runs as it did, without graphs"
        self._graphs = DecodeGraphs(self._model, self._cache, paged, sizes, self.spec)
        return f"decode uses {paged.name}, and captures its graphs between passes"

    def _capture_late(self, graphs: DecodeGraphs) -> None:
        """All ranks run the same passes, so they capture together."""
        self._passes += 1
        if self._passes > PASSES_BEFORE_CAPTURE:
            self.lora.in_pass = []
            with self._memory.capturing():
                graphs.capture_next()

    def _drop_graphs(self) -> None:
        """Graphs hold the addresses of the cache and of the collectives."""
        graphs, self._graphs = self._graphs, None
        if graphs:
            graphs.close()

    def leave(self) -> None:
        self._drop_graphs()
        self.groups.close()

    @torch.inference_mode()
    def rejoin(self) -> None:
        self._drop_graphs()
        self.groups.connect(self.spec.rendezvous, self.device)

    @torch.inference_mode()
    def sync_dp(self, tokens: int) -> bool:
        return self._dispatcher.sync_dp(tokens)

    @torch.inference_mode()
    def forward(self, rows: list[Row], feedback: Feedback | None = None) -> None:
        self._drafts = drafts_of(rows)
        if isinstance(self._graphs, DecodeGraphs) and self._graphs.uncaptured:
            self._capture_late(self._graphs)
        graphs = None if any(row.sequence.adapter for row in rows) else self._graphs
        if isinstance(graphs, DecodeGraphs) and _decodes(rows):
            self.lora.in_pass = []
            if (hidden := graphs.run(rows, feedback)) is not None:
                self._logits = self._model.logits(hidden)
                return
        batch = self._make_batch(rows).apply_feedback(feedback, self._cache.spare_block)
        self.lora.begin_pass(rows, batch.own)
        if isinstance(graphs, CpuGraph):
            self._compute_logits(batch, graphs.run(batch))
        else:
            self._compute_logits(batch, self._model.run(batch, self._cache))

    def _make_batch(self, rows: list[Row]) -> Batch:
        spare = self._cache.spare_block
        paged = None if self._drafts else self._paged
        if paged and _decodes(rows) and paged.takes(rows, len(rows), spare):
            return PagedBatch.of(rows, paged, spare)
        return self._batch_for(rows, self._attention, self._windows)

    def _batch_for(self, rows: list[Row], attention: Attention, windows: set[int | None]) -> Batch:
        if isinstance(attention, ContextParallelAttention):
            return ContextParallelBatch(rows, attention, windows)
        return (KernelBatch if self._has_kernels else Batch)(rows, attention, windows)

    def _compute_logits(self, batch: Batch, hidden: Tensor) -> None:
        self._logits = self._model.logits(batch.sampling_rows(hidden))
        self._hidden = batch, hidden

    @torch.inference_mode()
    def logits_after(self, offsets: list[int]) -> Tensor:
        assert self._hidden, "a pass that only decodes has no prompt"
        batch, hidden = self._hidden
        return self._model.logits(batch.rows_at(hidden, upload(offsets, self.device)))

    @torch.inference_mode()
    def sample(self, sequences: list[Sequence]) -> Pending:
        logits, self._logits, self._hidden = self._logits, None, None
        assert logits is not None
        return self._draw(logits, sequences, self._drafts)

    def _draw(self, logits: Tensor, sequences: list[Sequence], drafts: Drafts | None) -> Pending:
        """One rank decides for its DP group, since another's hardware may round differently."""
        group = self.groups.dp
        if self._sampler:
            draw = self._sampler.draw(logits, sequences, drafts)
            return Pending(self.device, group.broadcast(draw.tokens), draw)
        count = len(sequences) + sum(map(len, drafts or ()))
        tokens = torch.empty(count, dtype=torch.int64, device=self.device)
        return Pending(self.device, group.broadcast(tokens))

    def forward_dummy(self) -> None:
        self.forward(self._dummy_rows())
        self._logits = self._hidden = None

    def _dummy_rows(self) -> list[Row]:
        return [dummy_row([0], [self._cache.spare_block])]

    def release(self, sequence_ids: list[int]) -> None:
        if self._sampler:
            self._sampler.release(sequence_ids)

    def read_blocks(self, block_ids: list[int]) -> Tensor:
        return self._cache.read(block_ids)

    @torch.inference_mode()
    def write_blocks(self, block_ids: list[int], data: Tensor) -> None:
        self._cache.write(block_ids, data)


def _decodes(rows: list[Row]) -> bool:
    return all(row.sequence.computed + 1 == len(row.sequence.token_ids) for row in rows)
