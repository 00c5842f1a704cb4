"""The checks that a step passes before it touches KV. The proto's comments are their spec."""

import math
from collections.abc import Collection, Mapping
from collections.abc import Sequence as Ids

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Spec
from workers.engine.block_tables import BlockTables
from workers.sequence import Adapter, Row, Sequence
from workers.thinking_budget import ThinkingBudget

FLOAT_RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0, math.inf),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}


class Refusal(Exception):
    def __init__(self, field: str, why: str, code: pb.Code.ValueType = pb.CODE_INVALID_ARGUMENT):
        super().__init__(f"{field}: {why}")
        self.field = field
        self.code = code

    def error(self, sequence_id: int | None = None, request: str = "step") -> pb.Error:
        subject = request if sequence_id is None else f"sequence {sequence_id}"
        return pb.Error(
            code=self.code, message=f"{subject}: {self}", sequence_id=sequence_id, field=self.field
        )


class StepValidator:
    """Each method raises a Refusal that names the field at fault."""

    def __init__(
        self,
        spec: Spec,
        kv: pb.KvInfo,
        adapters: Mapping[str, Adapter],
        tables: BlockTables,
        leased: Collection[int],
    ) -> None:
        self._adapters = adapters
        self._tables = tables
        self.leased = leased
        self._spec = spec
        self._limits = spec.limits
        self._vocab_size = spec.vocab_size
        self._max_model_len = spec.max_model_len
        self._block_size = kv.block_size
        self._device_blocks = kv.device_blocks
        self._host_blocks = kv.host_blocks

    def check_step(self, step: pb.Step) -> None:
        rows = len(step.sequence_ids)
        self.check_limit("sequence_ids", rows, "max_step_sequences")
        self.check_limit("new_sequences", len(step.new_sequences), "max_step_sequences")
        self.check_limit("iterations", step.iterations, "max_iterations")
        block_counts = step.new_block_counts[:]
        for field, counts in (
            ("token_counts", step.token_counts),
            ("new_block_counts", block_counts),
        ):
            if len(counts) not in (0, rows):
                raise Refusal(field, f"has {len(counts)} entries for {rows} sequence_ids")
        if (needed := sum(block_counts)) != len(step.new_block_ids):
            raise Refusal(
                "new_block_ids",
                f"has {len(step.new_block_ids)} entries, but new_block_counts add up to {needed}",
            )
        if step.dummy and rows:
            raise Refusal("dummy", f"a dummy step has no rows, but this one has {rows}")
        if has_moves(step):
            self._check_moves(step)

    def _check_moves(self, step: pb.Step) -> None:
        _check_pairs("swap_out", step.swap_out, self._device_blocks, self._host_blocks)
        _check_pairs("swap_in", step.swap_in, self._host_blocks, self._device_blocks)
        _check_pairs("copy", step.copy, self._device_blocks, self._device_blocks)
        if both := set(step.copy.sources).intersection(step.copy.targets):
            raise Refusal("copy.targets", f"block {min(both)} is also a source")
        self._check_writable("swap_in.targets", step.swap_in.targets)
        self._check_writable("copy.targets", step.copy.targets)

    def check_limit(self, field: str, amount: int, limit: str) -> None:
        if amount > (most := getattr(self._limits, limit)):
            raise Refusal(field, f"{amount} is over {limit}, {most}", pb.CODE_RESOURCE_EXHAUSTED)

    def check_written(self, field: str, table: Ids[int], tokens: int) -> None:
        """The table must cover the tokens."""
        if tokens and (written := self._tables.written.leading_tokens(table)) < tokens:
            index, count = divmod(written, self._block_size)
            raise Refusal(
                field,
                f"claims the KV of {tokens} tokens, and only {written} have been written in this "
                f"epoch: block {table[index]} holds {count}",
                pb.CODE_FAILED_PRECONDITION,
            )

    def make_sequence(self, new: pb.NewSequence) -> Sequence:
        """Its table is left empty, for BlockTables to fill."""
        length = len(new.token_ids)
        if not length:
            raise Refusal("token_ids", "is empty")
        if length >= self._max_model_len:
            raise Refusal(
                "token_ids",
                f"{length} tokens leave no room for output within the model's limit of "
                f"{self._max_model_len}",
            )
        self._check_tokens("token_ids", new.token_ids)
        if new.prompt_length > length:
            raise Refusal("prompt_length", f"{new.prompt_length} is more than the {length} tokens")
        if new.computed_tokens >= length:
            raise Refusal(
                "computed_tokens",
                f"{new.computed_tokens} leaves none of {length} tokens to compute",
            )
        _check_blocks("block_ids", new.block_ids, self._device_blocks)
        check_distinct("block_ids", new.block_ids)
        self._check_covers(len(new.block_ids), new.computed_tokens)
        self._check_sampling(new.sampling)
        self.check_written("computed_tokens", new.block_ids, new.computed_tokens)

        prompt_length = new.prompt_length or length
        max_length = prompt_length + (new.sampling.max_tokens or self._max_model_len)
        if length >= max_length:
            raise Refusal("sampling.max_tokens", "the sequence already has that many")
        # A copy, as a reference would keep the whole request in memory.
        sampling = pb.Sampling()
        sampling.CopyFrom(new.sampling)
        return Sequence(
            id=new.id,
            token_ids=list(new.token_ids),
            prompt_length=prompt_length,
            computed=new.computed_tokens,
            block_ids=[],
            sampling=sampling,
            max_length=min(max_length, self._max_model_len),
            stop_ids=frozenset(sampling.stop_token_ids),
            thinking_budget=self._thinking_budget(new, prompt_length),
            adapter=self._find_adapter(new.adapter),
        )

    def check_row(self, row: Row, blocks: list[int], iterations: int) -> None:
        sequence, count = row.sequence, row.count
        if sequence.lost_blocks:
            why = f"its KV in block {min(sequence.lost_blocks)} has been overwritten"
            raise Refusal("block_ids", why, pb.CODE_FAILED_PRECONDITION)
        if sequence.adapter and sequence.adapter.weights is None:
            raise Refusal("adapter", f"{sequence.adapter.name!r} was unloaded")
        pending = len(sequence.token_ids) - sequence.computed
        if not 0 < count <= pending:
            raise Refusal("token_counts", f"{count} is not from 1 to the {pending} left to compute")
        if blocks:
            _check_blocks("new_block_ids", blocks, self._device_blocks)
            if len(blocks) > 1:
                check_distinct("new_block_ids", blocks)
            for block_id in blocks:
                if self._tables.holds(sequence, block_id):
                    raise Refusal("new_block_ids", f"block {block_id} appears twice")
        end = row.end(iterations)
        self._check_covers(len(sequence.block_ids) + len(blocks), end)
        if self.leased or self._tables.pulling:
            first, last = sequence.computed // self._block_size, (end - 1) // self._block_size
            table = sequence.block_ids[first : last + 1] + blocks
            self._check_writable("block_ids", table[: last + 1 - first])

    def _check_writable(self, field: str, block_ids: Ids[int]) -> None:
        for block_id in block_ids:
            if block_id in self.leased:
                why = f"block {block_id} is exported, and its lease has not ended"
                raise Refusal(field, why, pb.CODE_FAILED_PRECONDITION)
            if block_id in self._tables.pulling:
                why = f"a pull is writing block {block_id}"
                raise Refusal(field, why, pb.CODE_FAILED_PRECONDITION)

    def _find_adapter(self, wanted: pb.Adapter) -> Adapter | None:
        if not (wanted.name or wanted.digest):
            return None
        if (adapter := self._adapters.get(wanted.name)) is None:
            raise Refusal("adapter", f"{wanted.name!r:.220} is not loaded")
        if wanted.digest not in ("", adapter.digest):
            raise Refusal("adapter", f"{wanted.name!r} has other weights than that digest's")
        return adapter

    def _thinking_budget(self, new: pb.NewSequence, prompt_length: int) -> ThinkingBudget | None:
        if not new.sampling.HasField("thinking_budget"):
            return None
        if not self._spec.HasField("thinking"):
            raise Refusal(
                "sampling.thinking_budget",
                "the model has no known thinking tokens; name them with the daemon's "
                "--thinking-start and --thinking-stop",
            )
        spec, prompt = self._spec, new.token_ids[:prompt_length]
        return ThinkingBudget(
            new.sampling.thinking_budget, spec.thinking, spec.eos_token_ids, prompt
        )

    def _check_covers(self, blocks: int, tokens: int) -> None:
        if blocks * self._block_size < tokens:
            raise Refusal(
                "block_ids",
                f"the table is too short: {tokens} tokens need "
                f"{math.ceil(tokens / self._block_size)} blocks, and it has {blocks}",
            )

    def _check_tokens(self, field: str, token_ids: Ids[int]) -> None:
        if (highest := max(token_ids, default=0)) >= self._vocab_size:
            raise Refusal(field, f"token {highest} is outside the vocabulary of {self._vocab_size}")

    def _check_sampling(self, sampling: pb.Sampling) -> None:
        for name, (low, high) in FLOAT_RANGES.items():
            value = getattr(sampling, name)
            if not (math.isfinite(value) and low <= value <= high):
                bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise Refusal(f"sampling.{name}", f"must be finite and {bounds}, not {value:g}")
        if sampling.logprobs > (most := self._limits.max_logprobs):
            raise Refusal("sampling.logprobs", f"{sampling.logprobs} is over max_logprobs, {most}")
        self._check_tokens("sampling.stop_token_ids", sampling.stop_token_ids)


def has_moves(step: pb.Step) -> bool:
    return step.HasField("swap_out") or step.HasField("swap_in") or step.HasField("copy")


def _check_pairs(field: str, pairs: pb.BlockPairs, source_pool: int, target_pool: int) -> None:
    if len(pairs.sources) != len(pairs.targets):
        raise Refusal(field, f"has {len(pairs.sources)} sources and {len(pairs.targets)} targets")
    if pairs.sources:
        _check_blocks(f"{field}.sources", pairs.sources, source_pool)
        _check_blocks(f"{field}.targets", pairs.targets, target_pool)
        check_distinct(f"{field}.targets", pairs.targets)


def _check_blocks(field: str, block_ids: Ids[int], pool: int) -> None:
    if block_ids and (highest := max(block_ids)) >= pool:
        raise Refusal(field, f"block {highest} is out of range: there are {pool}")


def check_distinct(field: str, block_ids: Ids[int]) -> None:
    seen: set[int] = set()
    for block_id in block_ids:
        if block_id in seen:
            raise Refusal(field, f"block {block_id} appears twice")
        seen.add(block_id)
