"""A step from its planning until its result."""

from dataclasses import dataclass, field

from stepring.scheduler.request import Request
from stepring.v1 import executor_pb2 as pb


@dataclass(slots=True)
class PlannedStep:
    """Its rows are kept in lists, since a list takes an entry far sooner than a message."""

    iterations: int = 1
    drafts: int = 0  # the most for a row in one pass
    # How far a row's KV could get past its planned end, through drafts up to this step's.
    headroom: int = 0
    ids: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # how far each will be computed, drafts aside
    token_counts: list[int] = field(default_factory=list)
    new_block_counts: list[int] = field(default_factory=list)
    new_block_ids: list[int] = field(default_factory=list)
    swapped_out: list[Request] = field(default_factory=list)
    # With the host blocks, which stay taken for as long as the step could fail.
    swapped_in: list[tuple[Request, list[int]]] = field(default_factory=list)

    @property
    def most_accepted(self) -> int:
        return self.iterations * self.drafts

    def write_to(self, step: pb.Step) -> None:
        step.iterations = self.iterations
        step.sequence_ids.extend(self.ids)
        if sum(self.token_counts) > len(self.ids):
            step.token_counts.extend(self.token_counts)
        if self.new_block_ids:
            step.new_block_counts.extend(self.new_block_counts)
            step.new_block_ids.extend(self.new_block_ids)
        if self.drafts:
            step.draft_counts.extend([self.drafts] * len(self.ids))
