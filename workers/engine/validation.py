"""The checks that a step passes before it touches KV. The proto's comments are their spec."""

import math
from collections.abc import Collection, Mapping
from collections.abc import Sequence as Ids

from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Spec
from workers.constraints.build import constraints_of, stop_ids_of
from workers.engine import state_rules
from workers.engine.block_tables import BlockTables
from workers.engine.sampling_checks import check_limit, check_sampling, check_tokens
from workers.errors import Refusal as Refusal
from workers.grammars.cache import Grammars
from workers.sequence import Adapter, Row, Sequence


class StepValidator:
    """Each method raises a Refusal that names the field at fault."""

    def __init__(
        self,
        spec: Spec,
        kv: pb.KvInfo,
        adapters: Mapping[str, Adapter],
        tables: BlockTables,
        leased: Collection[int],
        grammars: Grammars,
    ) -> None:
        self._grammars = grammars
        self._adapters = adapters
        self._tables = tables
        self.leased = leased
        self._spec = spec
        self._max_model_len = spec.max_model_len
        self._block_size = kv.block_size
        self._device_blocks = kv.device_blocks
        self._host_blocks = kv.host_blocks
        self._has_states = bool(kv.states)

    def check_step(self, step: pb.Step) -> None:
        rows = len(step.sequence_ids)
        self.check_limit("sequence_ids", rows, "max_step_sequences")
        self.check_limit("new_sequences", len(step.new_sequences), "max_step_sequences")
        self.check_limit("iterations", step.iterations, "max_iterations")
        block_counts = step.new_block_counts[:]
        for field, counts in (
            ("token_counts", step.token_counts),
            ("new_block_counts", block_counts),
            ("draft_counts", step.draft_counts),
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
        if self._has_states:
            state_rules.check_moves(step)
        _check_pairs("swap_out", step.swap_out, self._device_blocks, self._host_blocks)
        _check_pairs("swap_in", step.swap_in, self._host_blocks, self._device_blocks)
        _check_pairs("copy", step.copy, self._device_blocks, self._device_blocks)
        if both := set(step.copy.sources).intersection(step.copy.targets):
            raise Refusal("copy.targets", f"block {min(both)} is also a source")
        self._check_writable("swap_in.targets", step.swap_in.targets)
        self._check_writable("copy.targets", step.copy.targets)

    def check_limit(self, field: str, amount: int, limit: str) -> None:
        check_limit(field, amount, limit, self._spec)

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
        check_tokens("token_ids", new.token_ids, self._spec)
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
        check_sampling(new.sampling, self._spec)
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
            stop_ids=stop_ids_of(sampling, self._spec),
            constraints=constraints_of(
                sampling, self._spec, new.token_ids, prompt_length, self._grammars
            ),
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

    def _check_covers(self, blocks: int, tokens: int) -> None:
        if blocks * self._block_size < tokens:
            raise Refusal(
                "block_ids",
                f"the table is too short: {tokens} tokens need "
                f"{math.ceil(tokens / self._block_size)} blocks, and it has {blocks}",
            )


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
