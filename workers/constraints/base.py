"""The one interface between the sampler and all that restricts a sequence's tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy import ndarray

from stepring.v1 import executor_pb2 as pb
from workers.constraints.masks import Mask
from workers.errors import Refusal


class Bias(NamedTuple):
    token_ids: ndarray
    values: ndarray


@dataclass(slots=True)
class Ruling:
    """For one position."""

    forced: int | None = None  # the token, whatever the scores are
    allowed: Mask | None = None
    bias: Bias | None = None

    def keep_only(self, mask: Mask) -> None:
        self.allowed = mask if self.allowed is None else self.allowed & mask


class Constraint(ABC):
    """It is shown each token of the output. Either method may raise a Refusal."""

    field: str  # of Sampling

    @abstractmethod
    def restrict(self, ruling: Ruling) -> None:
        """Narrows the ruling for the token that comes next."""

    def follow(self, token: int) -> None:  # noqa: B027
        pass

    def save(self) -> Any:
        """What `restore` needs to undo the tokens that follow."""
        return vars(self).copy()

    def restore(self, saved: Any) -> None:
        vars(self).update(saved)


class Constraints:
    """A sequence's own. Only the rank that samples for its DP group ever asks them."""

    def __init__(self, members: Iterable[Constraint], prompt_length: int) -> None:
        """The members rule in order, until one forces a token."""
        self._members = list(members)
        self._seen = prompt_length
        self._is_stuck = False
        # Why the latest rulings ended in None.
        self.dead_end = Refusal("sampling", "no token is left", pb.CODE_INVALID_ARGUMENT)

    def rulings(self, token_ids: list[int], draft: Sequence[int] = ()) -> list[Ruling | None]:
        """For the next token, and for the one after each of the draft, which is then forgotten.

        None stands where no token is possible, or the draft cannot have come that far.
        """
        rulings = [self._catch_up(token_ids)]
        if draft and rulings[0]:
            saved = [member.save() for member in self._members]
            for token in draft:
                if not (rulings[-1] and _permits(rulings[-1], token)):
                    break
                rulings.append(self._rule_after([token]))
            for member, state in zip(self._members, saved, strict=True):
                member.restore(state)
        return rulings + [None] * (1 + len(draft) - len(rulings))

    def _catch_up(self, token_ids: list[int]) -> Ruling | None:
        if self._is_stuck:
            return None
        ruling = self._rule_after(token_ids[self._seen :])
        self._seen, self._is_stuck = len(token_ids), ruling is None
        return ruling

    def _rule_after(self, tokens: list[int]) -> Ruling | None:
        ruling = Ruling()
        try:
            for token in tokens:
                # Backwards, so that each finds those ahead of it as they were when they ruled.
                for member in reversed(self._members):
                    member.follow(token)
            for member in self._members:
                member.restrict(ruling)
                if ruling.forced is not None:
                    break
                if ruling.allowed is not None and ruling.allowed.is_empty:
                    raise Refusal(f"sampling.{member.field}", "rules out every token that is left")
        except Refusal as refusal:
            self.dead_end = refusal.with_traceback(None)
            return None
        return ruling


def _permits(ruling: Ruling, token: int) -> bool:
    if ruling.forced is not None:
        return token == ruling.forced
    return ruling.allowed is None or token in ruling.allowed
