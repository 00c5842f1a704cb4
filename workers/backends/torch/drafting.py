"""The torch backend with a draft model beside its own.

The draft model is sharded over the same ranks, and has a KV cache of its own under the same block
ids. It computes a sequence's tokens only once a draft is wanted, and trusts no KV that it has not
written for that sequence. So swaps, pulls and recoveries need not know of it.
"""

from dataclasses import replace
from pathlib import Path

import torch

from stepring.v1.executor_pb2 import KvInfo, Sampling
from stepring.v1.worker_pb2 import Findings, Spec
from workers.backends.torch.backend import TorchBackend
from workers.backends.torch.config import ModelConfig, model_config
from workers.backends.torch.cpu_graphs import KEPT_TOKENS, CpuGraph
from workers.backends.torch.kv_cache import KvCache
from workers.backends.torch.memory_plan import MemoryPlan, activation_bytes, weight_bytes
from workers.backends.torch.model import Model
from workers.backends.torch.shard import Shard, unsplittable
from workers.backends.torch.weights import Weights
from workers.errors import ConfigError
from workers.sequence import Row, Sequence
from workers.speculation.drafter import ModelDrafter

_HOST_COST = 0.03  # of a draft model's pass, as a share of the model's


class DraftingBackend(TorchBackend):
    _draft_graph: CpuGraph | None = None

    @classmethod
    def check(cls, findings: Findings) -> None:
        super().check(findings)
        spec = _draft_spec(findings.spec)
        try:
            config = model_config(spec)
            problems = list(unsplittable(config, spec))
            if config.sparse_layers:
                problems.append("the torch backend takes no draft model with experts")
        except ConfigError as error:
            problems = [str(error)]
        findings.problems.extend(f"--draft-model {spec.model_dir}: {each}" for each in problems)

    def _load_others(self) -> None:
        self._draft_config = config = model_config(_draft_spec(self.spec))
        weights, shard = self._draft_weights(), Shard.of(config, self.groups)
        self._draft_attention = self._make_attention(config, shard, weights.dtype)
        if weights.kept.needs_values:
            weights.kept.reserve(weight_bytes(config, weights, shard))
        part = self._choose_part(config)
        self._draft_model = Model(config, weights, shard, self.groups, self._dispatcher, part)

    def _plan_memory(self, config: ModelConfig, shard: Shard) -> MemoryPlan:
        plan, draft = super()._plan_memory(config, shard), model_config(_draft_spec(self.spec))
        weights, shard = self._draft_weights(), Shard.of(draft, self.groups)
        taken = weight_bytes(draft, weights, shard)
        taken += activation_bytes(draft, shard, self.groups, KEPT_TOKENS)
        block = plan.block + self._make_attention(draft, shard, weights.dtype).kv.block_bytes
        return replace(plan, step=plan.step + taken, block=block)

    def _draft_weights(self) -> Weights:
        return self._open_weights(Path(self.spec.draft_model_dir), prefix="draft ")

    @torch.inference_mode()
    def allocate(self, device_blocks: int) -> KvInfo:
        self._draft_graph = None
        vars(self).pop("_draft_cache", None)  # there is no room for two
        kv, attention = super().allocate(device_blocks), self._draft_attention
        self._draft_cache = KvCache(attention.kv, device_blocks, self.device)
        if self._has_kernels and self.groups.dp.size == 1 and self._may_use_graphs():
            self._draft_graph = CpuGraph(
                self._draft_model, self._draft_cache, self.spec.max_model_len
            )
        self.drafter = _Drafter(self, _size(self._draft_config) / _size(self.config))
        return kv

    @torch.inference_mode()
    def guess(self, rows: list[Row]) -> list[int]:
        """A pass of the draft model, and the wait for it. Gives a token for each row."""
        batch = self._batch_for(rows, self._draft_attention, set(self._draft_config.windows))
        graph, model = self._draft_graph, self._draft_model
        hidden = graph.run(batch) if graph else model.run(batch, self._draft_cache)
        logits = model.logits(batch.sampling_rows(hidden))
        tokens = self._draw(logits, [row.sequence for row in rows], None).token_ids()
        return [max(0, token) for token in tokens]


class _Drafter(ModelDrafter):
    """Draws with each sequence's own noise, so that two models that agree draw the same token."""

    def __init__(self, backend: DraftingBackend, relative_size: float) -> None:
        super().__init__()
        self.token_cost = relative_size + _HOST_COST
        self._backend = backend
        self._most_tokens = backend.spec.limits.max_step_tokens
        # Each sequence as the draft model has it, and how many of those tokens are real.
        self._shadows: dict[int, tuple[Sequence, int]] = {}

    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """A sequence that is far behind takes several calls to catch up, and has none till then."""
        rows, room = {}, self._most_tokens
        shadows = {sequence: self._shadow(sequence) for sequence in counts}
        for sequence in sorted(counts, key=lambda each: _behind(shadows[each])):
            if count := min(room, _behind(shadows[sequence])):
                rows[sequence], room = Row(shadows[sequence], count), room - count
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in rows}
        while rows:
            guesses = self._backend.guess(list(rows.values()))
            for (sequence, row), token in zip(rows.items(), guesses, strict=True):
                if row.samples:
                    drafts[sequence].append(token)
                    row.sequence.token_ids.append(token)
                row.sequence.computed += row.count
            rows = {
                each: Row(shadows[each], 1) for each in rows if 0 < len(drafts[each]) < counts[each]
            }
        return drafts

    def release(self, sequence_ids: list[int]) -> None:
        super().release(sequence_ids)
        for id_ in sequence_ids:
            self._shadows.pop(id_, None)

    def _shadow(self, sequence: Sequence) -> Sequence:
        """With the sequence's tokens, and KV for as long as its own agreed with them."""
        shadow, agreed = self._shadows.get(sequence.id) or (_blank_copy(sequence), 0)
        real, own = sequence.token_ids, shadow.token_ids
        while agreed < min(len(own), len(real)) and own[agreed] == real[agreed]:
            agreed += 1
        own[agreed:] = real[agreed:]
        shadow.computed = min(shadow.computed, agreed, len(real) - 1)
        self._shadows[sequence.id] = shadow, len(real)
        return shadow


def _blank_copy(sequence: Sequence) -> Sequence:
    """Without the options that keep state in the sampler, which could not be taken back."""
    names = ("temperature", "top_k", "top_p", "min_p", "seed")
    sampling = Sampling(**{name: getattr(sequence.sampling, name) for name in names})
    return Sequence(sequence.id, [], 0, 0, sequence.block_ids, sampling, sequence.max_length)


def _behind(shadow: Sequence) -> int:
    return len(shadow.token_ids) - shadow.computed


def _draft_spec(spec: Spec) -> Spec:
    draft = Spec()
    draft.CopyFrom(spec)
    draft.model_dir, draft.model_config = spec.draft_model_dir, spec.draft_model_config
    draft.ep = draft.etp = 1
    return draft


def _size(config: ModelConfig) -> int:
    """About how many rows of weights a token reads, times their width."""
    attention = 2 * (config.num_attention_heads + config.kv_heads) * config.head_size
    layers = config.num_hidden_layers * (attention + 3 * config.intermediate_size)
    return (layers + config.vocab_size) * config.hidden_size
