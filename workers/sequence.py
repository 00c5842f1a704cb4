"""What a worker remembers of a sequence between steps, and what a forward pass takes and gives."""

from array import array
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from stepring.v1.executor_pb2 import Logprobs, Sampling
from stepring.v1.worker_pb2 import Spec
from workers.constraints.base import Constraints

PLACEHOLDER = -1  # the last of a sequence's tokens, while that is still on the device
# In the place of a token, for logits that have a NaN or +inf, or nothing but -inf.
NOT_FINITE = -2
DEAD_END = -3  # likewise, where a sequence's constraints leave no token
_MOST_DRAFTS = 256  # in a full batch. Each takes a row of logits, and more would seldom pay

Drafts: TypeAlias = list[tuple[int, ...]]  # one for each row of a pass


@dataclass(slots=True, eq=False)
class Adapter:
    """One load of a LoRA adapter. Loading its name again makes another."""

    name: str
    digest: str
    weights: Any  # in the backend's own form; None once it is unloaded


@dataclass(slots=True, eq=False)
class Sequence:
    """Only the engine changes it. `token_ids` and `block_ids` only ever grow."""

    id: int
    token_ids: list[int]
    prompt_length: int
    computed: int  # leading tokens that have KV
    block_ids: list[int]
    sampling: Sampling
    max_length: int  # it stops on reaching this many tokens
    stop_ids: frozenset[int] = frozenset()
    constraints: Constraints | None = None
    adapter: Adapter | None = None
    images: tuple[Any, ...] = ()  # in the backend's own form
    # It alone may write `open_block`, up to this many tokens, so those rows need no check.
    unchecked_until: int = 0
    open_block: int = 0
    lost_blocks: frozenset[int] = frozenset()  # where its KV has been overwritten
    has_failed: bool = False  # in a pass that has been read. Only a pipeline's stage notes it
    # With both marks, and as int64, so that a pass joins them at little cost.
    packed_stop_ids: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.packed_stop_ids = array("q", [NOT_FINITE, DEAD_END, *self.stop_ids]).tobytes()


@dataclass(slots=True)
class Row:
    """Computes the next `count` tokens of its sequence, of which the last may be a draft."""

    sequence: Sequence
    count: int
    # Guesses at what follows the sequence's last token. The row samples after each of them too.
    draft: tuple[int, ...] = ()

    @property
    def token_ids(self) -> list[int]:
        start = self.sequence.computed
        return [*self.sequence.token_ids[start : start + self.count], *self.draft]

    @property
    def samples(self) -> bool:
        return self.sequence.computed + self.count >= len(self.sequence.token_ids)

    def end(self, iterations: int) -> int:
        """How many tokens the sequence can have computed after a step of that many passes."""
        end = self.sequence.computed + self.count
        if iterations > 1 and self.samples:
            # The last token of a sequence is sampled but never computed.
            return min(end + iterations, self.sequence.max_length) - 1
        return end


def drafts_of(rows: list[Row]) -> Drafts | None:
    """None if all are empty."""
    drafts = [row.draft for row in rows]
    return drafts if any(drafts) else None


def most_draws(spec: Spec) -> int:
    """In one pass: a token for each row, and one more for each draft token."""
    rows, drafts = spec.limits.max_step_sequences, spec.speculation.draft_tokens
    return max(rows, min(rows * (1 + drafts), rows + _MOST_DRAFTS, spec.limits.max_step_tokens))


def dummy_row(token_ids: list[int], block_ids: list[int]) -> Row:
    """Computes the last of the tokens, for a warm-up or a dummy batch."""
    count = len(token_ids)
    return Row(Sequence(0, token_ids, count, count - 1, block_ids, Sampling(), count + 1), 1)


@dataclass(slots=True)
class Sampled:
    """A token or NOT_FINITE for each row, in the rows' order."""

    token_ids: list[int]
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by sequence id, if it asked

    def without(self, sequences: list[Sequence], dropped: set[Sequence]) -> "Sampled":
        """`sequences` has the owner of each token."""
        pairs, ids = zip(sequences, self.token_ids, strict=True), {each.id for each in dropped}
        return Sampled(
            [token for sequence, token in pairs if sequence not in dropped],
            {id_: entry for id_, entry in self.logprobs.items() if id_ not in ids},
        )
