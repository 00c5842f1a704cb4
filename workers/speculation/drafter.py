"""What the engine asks of anything that guesses tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from workers.sequence import Sequence

_FADING = 0.99  # of a record in each pass, so that a drafter that was given up is tried again
_PRIOR, _PRIOR_WEIGHT = 0.7, 3


class Drafter(ABC):
    token_cost = 0.0  # of making drafts one token longer, as a share of the model's shortest pass
    prefers_whole = False  # a pass is quicker if every row has a draft of the full length

    @abstractmethod
    def chances(self, sequence: Sequence, known: int, most: int) -> list[float]:
        """For up to `most` tokens, the chance that each is accepted if all before it are.

        It uses no device, and reads only the sequence's first `known` tokens.
        """

    @abstractmethod
    def draft(self, counts: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to that many tokens for each. It follows `chances` for all of their tokens."""

    def on_verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:  # noqa: B027
        pass

    @abstractmethod
    def release(self, sequence_ids: list[int]) -> None:
        """Some may be unknown, and their ids may come again."""

    def reset(self) -> None:  # noqa: B027
        """Once all are released. Forgets what it has learnt, which a new rank does not know."""


@dataclass(slots=True)
class Record:
    """Of guesses, with older ones counting less."""

    hits: float = 0
    tries: float = 0

    def add(self, hits: int, tries: int, fading: float = 1) -> None:
        self.hits, self.tries = self.hits * fading + hits, self.tries * fading + tries

    def chance(self, prior: float, weight: float) -> float:
        return (self.hits + prior * weight) / (self.tries + weight)


class ModelDrafter(Drafter):
    """A model always has a guess, and only its record says how good that is."""

    def __init__(self) -> None:
        self._records: dict[int, Record] = {}
        self._shared = Record()  # what a new sequence starts from

    def chances(self, sequence: Sequence, known: int, most: int) -> list[float]:
        if (record := self._records.get(sequence.id)) is None:
            record = self._records[sequence.id] = Record()
        record.add(0, 0, _FADING)
        self._shared.add(0, 0, _FADING ** (1 / len(self._records)))
        return [record.chance(self._shared.chance(_PRIOR, _PRIOR_WEIGHT), _PRIOR_WEIGHT)] * most

    def on_verified(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        tries = min(drafted, accepted + 1)
        self._records[sequence.id].add(accepted, tries)
        self._shared.add(accepted, tries)

    def release(self, sequence_ids: list[int]) -> None:
        for id_ in sequence_ids:
            self._records.pop(id_, None)

    def reset(self) -> None:
        self._shared = Record()
