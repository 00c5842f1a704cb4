"""A cloud's worker. The body of each request is a Pass, and its answer a CloudMessage."""

from collections.abc import Callable
from itertools import islice
from time import perf_counter_ns
from typing import cast

from stepring.v1.executor_pb2 import Sampling, Step
from stepring.v1.layerwise_pb2 import CloudMessage, Pass
from stepring.v1.worker_pb2 import Reply, Round
from workers.backends.torch.split import SplitBackend
from workers.engine.validation import Refusal, check_distinct, has_moves
from workers.rpc.handlers import Handlers
from workers.rpc.profiler import Profiler
from workers.rpc.rank import Rank
from workers.rpc.step_handler import SKIPPED, StepHandler
from workers.sequence import Row, Sequence


class CloudStepHandler(StepHandler):
    def __init__(self, rank: Rank, profiler: Profiler) -> None:
        super().__init__(rank, profiler)
        self._backend = cast(SplitBackend, rank.backend)
        self._idle_since = perf_counter_ns()
        # Stands for every row's tokens, which the cloud never has.
        self._blank = [0] * (rank.spec.max_model_len + 1)

    def _run(self, request: Round.Request, skip: bool) -> Callable[[], Reply]:
        started = perf_counter_ns()
        if request.epoch != self._rank.epoch:
            self._rank.epoch = request.epoch
            self._rank.runner.reset()
            self._idle_since = started
        try:
            answer = (
                CloudMessage(refusal=SKIPPED.error.message)
                if skip or not request.body
                else CloudMessage(hidden=self._compute(Pass.FromString(request.body)))
            )
        except Refusal as refusal:
            answer = CloudMessage(refusal=str(refusal))
        reply = Reply()
        if answer.HasField("hidden"):
            reply.wait_ns, self._idle_since = started - self._idle_since, perf_counter_ns()
            reply.run_ns = self._idle_since - started
        if self._rank.leads_group:
            reply.run, reply.stepped = answer.SerializeToString(), answer.HasField("hidden")
            reply.computed_tokens = len(answer.hidden) // self._backend.token_bytes
        return lambda: reply

    def _compute(self, forward: Pass) -> bytes:
        moves = Step(swap_out=forward.swap_out, swap_in=forward.swap_in, copy=forward.copy)
        self._rank.runner.validator.check_step(moves)
        rows, tokens, hidden = self._make_rows(forward), sum(forward.lengths), forward.hidden
        self._rank.runner.validator.check_limit("lengths", tokens, "max_step_tokens")
        if len(hidden) != (needed := tokens * self._backend.token_bytes):
            raise Refusal("hidden", f"has {len(hidden)} bytes, and {tokens} tokens take {needed}")

        self._record(moves, rows)
        self._rank.mover.move(moves)
        if not rows:
            self._rank.runner.launcher.mark()
            return b""
        self._rank.runner.dp_sync.announce(tokens)
        with self._profiler.slice(f"pass (rows: {len(rows)}, tokens: {tokens})"):
            return self._backend.middle(rows, hidden)

    def _record(self, moves: Step, rows: list[Row]) -> None:
        """The edge has checked as much, but it is not the first edge to use these blocks."""
        tables, size = self._rank.runner.tables, self._rank.kv.block_size
        sequences = [row.sequence for row in rows]
        targets = [id_ for each in sequences for id_ in each.block_ids[each.computed // size :]]
        check_distinct("block_ids", targets)
        undo_moves = tables.move(moves) if has_moves(moves) else None
        try:
            for each in sequences:
                self._rank.runner.validator.check_written("computed", each.block_ids, each.computed)
        except Refusal:
            if undo_moves:
                undo_moves()
            raise
        for row in rows:
            tables.written.write(row.sequence.block_ids, row.sequence.computed, row.end(1))

    def _make_rows(self, forward: Pass) -> list[Row]:
        count, kv, longest = len(forward.lengths), self._rank.kv, self._rank.spec.max_model_len
        self._rank.runner.validator.check_limit("lengths", count, "max_step_sequences")
        if len(forward.computed) != count:
            raise Refusal("computed", f"has {len(forward.computed)} entries for {count} lengths")
        if (highest := max(forward.block_ids, default=0)) >= kv.device_blocks:
            why = f"block {highest} is out of range: there are {kv.device_blocks}"
            raise Refusal("block_ids", why)

        block_ids, sampling, rows = iter(forward.block_ids), Sampling(), []
        for computed, length in zip(forward.computed, forward.lengths, strict=True):
            if not 0 < length <= longest - computed:
                raise Refusal("lengths", f"{length} after {computed} is 0, or passes {longest}")
            blocks = -(-(computed + length) // kv.block_size)
            if len(table := list(islice(block_ids, blocks))) < blocks:
                raise Refusal("block_ids", "has too few entries for the rows' tokens")
            sequence = Sequence(
                id=0,
                token_ids=self._blank,
                prompt_length=0,
                computed=computed,
                block_ids=table,
                sampling=sampling,
                max_length=longest,
            )
            rows.append(Row(sequence, length))
        return rows


class CloudHandlers(Handlers):
    step_handler_type = CloudStepHandler
