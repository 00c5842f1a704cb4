"""Which sequences have each block in their tables, and what one's write does to the others.

Only the step lane changes it, and nothing in it depends on when a pass is read. So all ranks give
the same verdict on every step.
"""

from collections.abc import Callable, Collection, Iterable, Iterator

from stepring.v1.executor_pb2 import KvInfo, Step
from stepring.v1.worker_pb2 import PullNews
from workers.engine.written_kv import WrittenKv
from workers.sequence import Row, Sequence


class BlockTables:
    def __init__(self, kv: KvInfo, written: WrittenKv | None = None) -> None:
        self.written = written or WrittenKv(kv)
        self.pulling: set[int] = set()  # blocks that a pull is writing
        # Blocks that are shared although a holder may yet write them. Most schedulers have none.
        self.contested: set[int] = set()
        self._block_size = kv.block_size
        # In the order of their coming, each with the position of its first token in the block.
        self._holders: dict[int, dict[Sequence, int]] = {}
        self._replaced: set[int] = set()  # by moves and pulls since the last pass

    def clear(self) -> None:
        """For a new epoch, once all sequences are removed."""
        self.written.clear()
        self.pulling.clear()

    def holds(self, sequence: Sequence, block_id: int) -> bool:
        return sequence in self._holders.get(block_id, ())

    def extend(self, sequence: Sequence, block_ids: Iterable[int]) -> None:
        table, size = sequence.block_ids, self._block_size
        for block_id in block_ids:
            first = len(table) * size
            table.append(block_id)
            if not (holders := self._holders.get(block_id)):
                self._holders[block_id] = {sequence: first}
                continue
            holders[sequence] = first
            # If any but the oldest could write it, it is contested already.
            oldest = next(iter(holders))
            if min(sequence.computed - first, oldest.computed - holders[oldest]) < size:
                self.contested.add(block_id)
                oldest.unchecked_until = 0

    def open_next(self, sequence: Sequence, new_blocks: list[int]) -> bool:
        """Moves on from an open block that is full, if the next is plainly the sequence's own."""
        table, index = sequence.block_ids, sequence.computed // self._block_size
        if len(table) > index and not new_blocks:
            if (block_id := table[index]) in self.contested:
                return False
        elif len(table) == index and len(new_blocks) == 1:
            if (block_id := new_blocks[0]) in self._holders or block_id >= len(self.written.device):
                return False
            table.append(block_id)
            self._holders[block_id] = {sequence: sequence.computed}
        else:
            return False
        sequence.open_block = block_id
        sequence.unchecked_until += self._block_size
        return True

    def remove(self, sequence: Sequence) -> None:
        sequence.unchecked_until = 0
        for block_id in sequence.block_ids:
            holders = self._holders[block_id]
            del holders[sequence]
            if not holders:
                del self._holders[block_id]
            elif len(holders) == 1:
                self.contested.discard(block_id)

    def move(self, step: Step) -> Callable[[], None]:
        """Takes in its swaps and copies. Returns what undoes that, for a step that then fails."""
        targets = [*step.swap_in.targets, *step.copy.targets]
        counts = self.written.snapshot()
        lost = {each: each.lost_blocks for id_ in targets for each in self._holders.get(id_, ())}

        def undo() -> None:
            self.written.restore(counts)
            for sequence, blocks in lost.items():
                sequence.lost_blocks = blocks

        self.written.move(step)
        self._on_replaced(targets)
        return undo

    def apply_pulls(self, news: PullNews) -> None:
        self.pulling.update(news.begun)
        self.pulling.difference_update(news.ended)
        for block_id in news.begun:
            self.written.device[block_id] = 0
        for block_id, tokens in zip(news.ended, news.tokens, strict=True):
            self.written.device[block_id] = tokens
        self._on_replaced([*news.begun, *news.ended])

    def void(self, block_ids: Iterable[int]) -> None:
        """The last pass has left NaN in them. Those that were filled anew since then are good."""
        spoilt = [block_id for block_id in block_ids if block_id not in self._replaced]
        for block_id in spoilt:
            self.written.device[block_id] = 0
        self._on_replaced(spoilt)

    def own_until(self, sequence: Sequence, end: int, leased: Collection[int]) -> int:
        """How far towards `end` its table goes on in blocks that it alone may write."""
        size, table = self._block_size, sequence.block_ids
        for index in range(sequence.computed // size, min(len(table), -(-end // size))):
            if any(table[index] in taken for taken in (self.contested, self.pulling, leased)):
                return index * size
        return min(end, len(table) * size)

    def reject(self, row: Row, accepted: int) -> None:
        """Comes before `advance`, and voids the blocks that only the rest of its draft wrote."""
        size, end = self._block_size, row.sequence.computed + row.count
        kept = end - len(row.draft) + accepted
        for block_id in row.sequence.block_ids[-(-kept // size) : -(-end // size)]:
            self.written.device[block_id] = 0

    def recheck(self, block_ids: Iterable[int]) -> None:
        """Has the next row of each of their holders checked in full."""
        for block_id in block_ids:
            for sequence in self._holders.get(block_id, ()):
                sequence.unchecked_until = 0

    def clashes(self, rows: list[Row], iterations: int) -> dict[Sequence, tuple[int, Sequence]]:
        """The rows that must give way, each with a block and the row that needs it.

        Of those that write one block, the first to have had it stays.
        """
        size, ends = self._block_size, {row.sequence: row.end(iterations) for row in rows}
        found: dict[Sequence, tuple[int, Sequence]] = {}
        for block_id in sorted(self.contested):
            holders = self._holders[block_id]
            unfinished = [each for each, first in holders.items() if each.computed < first + size]
            if not unfinished:
                self.contested.remove(block_id)
            elif writers := [each for each in unfinished if ends.get(each, 0) > holders[each]]:
                writer, *later = writers
                for each in later:
                    found.setdefault(each, (block_id, writer))
                for reader in self._victims(block_id, writer, writer.computed, ends[writer]):
                    if reader in ends and reader not in later:
                        found.setdefault(writer, (block_id, reader))
        return found

    def advance(self, rows: list[Row], overran: Collection[Sequence]) -> None:
        """Takes in a pass. The rows that `overran` have been removed, and wrote nothing."""
        counts, size = self.written.device, self._block_size
        self._replaced.clear()
        for row in rows:
            sequence = row.sequence
            sequence.computed = end = sequence.computed + row.count
            if end <= sequence.unchecked_until:
                counts[sequence.open_block] = end % size or size
            elif sequence not in overran:
                self._on_written(sequence, end - row.count, end)

    def _on_written(self, sequence: Sequence, start: int, end: int) -> None:
        table, size = sequence.block_ids, self._block_size
        self.written.write(table, start, end)
        last = (end - 1) // size
        sequence.open_block, sequence.unchecked_until = table[last], (last + 1) * size
        if self.contested:
            for block_id in self.contested.intersection(table[start // size : last + 1]):
                sequence.unchecked_until = 0
                for victim in self._victims(block_id, sequence, start, end):
                    victim.lost_blocks |= {block_id}
                    victim.unchecked_until = 0

    def _victims(self, block_id: int, writer: Sequence, start: int, end: int) -> Iterator[Sequence]:
        """Those that lose KV in the block if `writer` computes its tokens from `start` to `end`."""
        holders = self._holders[block_id]
        first = holders[writer]
        for other, theirs in holders.items():
            count = min(other.computed - theirs, self._block_size)
            if other is writer or count <= max(0, start - first):
                continue
            # A prompt that is cached whole computes its last token again, to the same KV. Only a
            # prompt's tokens are compared, since a later one may still be on the device.
            length = first + count
            if not (
                theirs == first
                and length <= min(end, writer.prompt_length)
                and other.adapter is writer.adapter
                and other.token_ids[:length] == writer.token_ids[:length]
            ):
                yield other

    def _on_replaced(self, block_ids: list[int]) -> None:
        """As for a new sequence, it is the scheduler's word that the KV there is the holders'."""
        self._replaced.update(block_ids)
        for block_id in block_ids:
            for sequence, first in self._holders.get(block_id, {}).items():
                sequence.unchecked_until = 0
                if self.written.device[block_id] < min(sequence.computed - first, self._block_size):
                    sequence.lost_blocks |= {block_id}
                elif block_id in sequence.lost_blocks:
                    sequence.lost_blocks -= {block_id}
