"""Adds drafts to a pass's rows, and takes in those that the pass bears out.

A draft follows the latest token, and the next pass starts where the accepted tokens end. So a pass
with drafts overlaps with neither neighbour. Whether that is worth it is judged without the token
that may still be on the device, even by a rank that has read it.
"""

from collections import defaultdict
from collections.abc import Collection
from itertools import accumulate

from stepring.v1.executor_pb2 import KvInfo, Logprobs, Step
from workers.backends.base import Backend
from workers.engine.block_tables import BlockTables
from workers.engine.launcher import Launcher
from workers.engine.non_finite import make_finite
from workers.engine.step_result import StepResultBuilder
from workers.sequence import NOT_FINITE, Row, Sampled, Sequence, most_draws
from workers.speculation.costs import Costs
from workers.speculation.ngram import NgramDrafter


class Speculator:
    def __init__(
        self,
        backend: Backend,
        kv: KvInfo,
        launcher: Launcher,
        tables: BlockTables,
        leased: Collection[int],
    ) -> None:
        spec = backend.spec
        self.drafter = backend.drafter or NgramDrafter()
        self._launcher, self._tables, self._leased = launcher, tables, leased
        self._backend, self._kv = backend, kv
        self._costs = Costs.of(spec)
        self._most_each = spec.speculation.draft_tokens
        self._most_tokens, self._most_draws = spec.limits.max_step_tokens, most_draws(spec)

    def add_drafts(
        self, rows: list[Row], step: Step, iteration: int, stopping: Collection[Sequence]
    ) -> list[Row] | None:
        """The rows with their drafts, or None if there is none.

        `stopping` is a live view of the sequences whose last token has ended them.
        """
        if not (self._most_each and step.draft_counts):
            return None
        tokens = sum(row.count for row in rows)
        passes_after = (step.iterations or 1) - 1 - iteration
        most = min(self._most_tokens - tokens, self._most_draws - len(rows))
        if most <= 0 or not self._costs.may_pay(tokens):
            return None
        allowed = dict(zip(step.sequence_ids, step.draft_counts, strict=True))
        decoding = [row.sequence for row in rows if _decodes(row) and allowed[row.sequence.id]]
        if not (limits := {each: min(allowed[each.id], self._most_each) for each in decoding}):
            return None
        if self._launcher.is_ahead:
            if not self._choose(limits, tokens, most, passes_after, unknown=1):
                return None
            self._launcher.wait()
            if any(row.sequence in stopping for row in rows):
                return None
        if not (counts := self._choose(limits, tokens, most, passes_after, unknown=0)):
            return None
        drafts = {each: _usable(each, draft) for each, draft in self.drafter.draft(counts).items()}
        if not any(drafts.values()):
            return None
        return [
            Row(row.sequence, 1 + len(draft), draft) if (draft := drafts.get(row.sequence)) else row
            for row in rows
        ]

    def verify(
        self, rows: list[Row], builder: StepResultBuilder
    ) -> tuple[list[Row], Sampled] | None:
        """Waits for the pass, and makes the accepted drafts their sequences' tokens.

        Returns the pass as if it had known them: rows without drafts, and a token for each. After
        None it has taken in nothing, and the pass must run again without drafts.
        """
        pending, result = self._launcher.take(), builder.response.result
        drawn, entries = pending.token_ids(), pending.logprobs()
        starts = list(accumulate((1 + len(row.draft) for row in rows[:-1]), initial=0))
        if NOT_FINITE in drawn and self._is_spoilt(rows, starts, drawn):
            return None
        plain, last = list[Row](), dict[Sequence, int]()
        by_depth: defaultdict[int, dict[Sequence, int]] = defaultdict(dict)
        for row, start in zip(rows, starts, strict=True):
            sequence, draft = row.sequence, row.draft
            count = _accepted(draft, drawn[start : start + len(draft) + 1])
            if draft:
                sequence.token_ids += draft[:count]
                self.drafter.on_verified(sequence, len(draft), count)
                self._tables.reject(row, count)
                builder.drafted[sequence.id] = builder.drafted.get(sequence.id, 0) + len(draft)
                result.accepted_tokens += count
                result.computed_tokens += count
                for depth in range(count):
                    by_depth[depth][sequence] = start + depth
            plain.append(Row(sequence, 1 + count) if draft else row)
            last[sequence] = start + count

        def pick(places: dict[Sequence, int]) -> tuple[list[int], dict[int, Logprobs]]:
            asked = {each.id: entries[at] for each, at in places.items() if at in entries}
            return [drawn[at] for at in places.values()], asked

        builder.passes += [(list(places), Sampled(*pick(places))) for places in by_depth.values()]
        return plain, Sampled(*pick(last))

    def _is_spoilt(self, rows: list[Row], starts: list[int], drawn: list[int]) -> bool:
        """Clears the NaN that drafts have left. No mask stops one, so it may have reached back."""
        size, is_spoilt = self._kv.block_size, False
        for row, start in zip(rows, starts, strict=True):
            if row.draft and NOT_FINITE in drawn[start : start + row.count]:
                first, table = row.sequence.computed, row.sequence.block_ids
                written = table[first // size : (first + row.count - 1) // size + 1]
                make_finite(self._backend, self._kv, written)
                is_spoilt |= drawn[start] == NOT_FINITE
        if not is_spoilt:
            return False
        for row in rows:
            self._tables.reject(row, 0)
        return True

    def _choose(
        self, limits: dict[Sequence, int], tokens: int, most: int, passes_after: int, unknown: int
    ) -> dict[Sequence, int]:
        """How long each draft should be, judged without the last `unknown` tokens."""
        costs = self._costs.with_context(sum(each.computed for each in limits) / len(limits))
        drafter, least, chances = self.drafter, costs.least_chance(tokens), {}
        for sequence, limit in limits.items():
            each = drafter.chances(sequence, len(sequence.token_ids) - unknown, limit)
            if each and (each[0] > least or drafter.prefers_whole):
                chances[sequence] = each[: self._room(sequence, len(each), passes_after)]
        if not chances:
            return {}
        counts = costs.choose(list(chances.values()), tokens, most, drafter.token_cost)
        whole = [len(each) for each in chances.values()]
        if drafter.prefers_whole and sum(whole) <= min(most, 2 * sum(counts)):
            counts = whole
        return {sequence: count for sequence, count in zip(chances, counts, strict=True) if count}

    def _room(self, sequence: Sequence, wanted: int, passes_after: int) -> int:
        """For drafts that leave room for the step's later passes."""
        start, last = sequence.computed + 1, sequence.max_length - 1  # which is never computed
        reach = min(start + wanted + passes_after, last)
        end = self._tables.own_until(sequence, reach, self._leased)
        return max(0, end - start - (0 if end == last else passes_after))


def _decodes(row: Row) -> bool:
    sequence = row.sequence
    return sequence.prompt_length <= sequence.computed == len(sequence.token_ids) - 1


def _usable(sequence: Sequence, draft: list[int]) -> tuple[int, ...]:
    """A stop token is sampled, but never computed."""
    stops = (at for at, token in enumerate(draft) if token in sequence.stop_ids)
    return tuple(draft[: next(stops, None)])


def _accepted(draft: tuple[int, ...], drawn: list[int]) -> int:
    """A failure is left to the next pass, so that the tokens before it are shown."""
    count = 0
    while count < len(draft) and draft[count] == drawn[count] and drawn[count + 1] >= 0:
        count += 1
    return count
