"""The names that requests may ask for, and the one model that each of them stands for."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stepring.identity.parts import Parts, differences

log = logging.getLogger("stepring")


@dataclass(frozen=True)
class ModelCard:
    """A name that requests may ask for: a model's, or that of an adapter for the model `base`."""

    name: str
    base: str
    max_model_len: int
    room: int  # the longest sequence that also fits in its KV cache
    identity: str  # equal where a request would go on with the same tokens
    boot_id: int  # of the daemon that said so
    parts: Parts = field(default_factory=dict, compare=False)  # of the identity
    origin: str = ""  # its identity before any weights update, if that is known
    weights: str = ""  # the daemon's fingerprint
    # What a daemon of 0.1.0 would call those two. Empty if it is one, or has no word for them.
    sampled_origin: str = ""
    sampled_weights: str = ""
    vocab_size: int = 0
    eos_token_ids: tuple[int, ...] = ()
    thinking_ids: tuple[int, int] | None = None  # that start and stop it
    max_images: int = 0
    no_images: str = ""  # why that is 0

    @property
    def is_of_first_release(self) -> bool:
        return not self.sampled_origin

    def is_among(self, cards: Mapping[str, "ModelCard"]) -> bool:
        """A model stays the same one when its operator updates its weights."""
        if not (other := cards.get(self.name)):
            return False
        theirs = other.identity, other.origin or other.identity
        if self.identity in theirs or self.origin in theirs:
            return True
        return self.identity == other.sampled_origin or other.identity == self.sampled_origin


class Names:
    """A name stays with the first model that had it, for as long as any upstream lists that.

    One that is down still does, so a crash never passes its name to another model.
    """

    def __init__(self) -> None:
        self._owners: dict[str, ModelCard] = {}
        self._rivals: dict[str, ModelCard] = {}

    def settle(self, offered: Sequence[ModelCard]) -> list[ModelCard]:
        """Gives those of the upstreams' cards that may serve their names."""
        owners = {card.name: card for card in reversed(offered)}
        # A card of 0.1.0 may match two models that later daemons tell apart, so those have the say.
        by_release = sorted(offered, key=lambda card: not card.is_of_first_release)
        owners |= {card.name: card for card in by_release if card.is_among(self._owners)}
        rivals = {card.name: card for card in offered if not card.is_among(owners)}
        news = [name for name, card in rivals.items() if not card.is_among(self._rivals)]
        self._owners, self._rivals = owners, rivals
        for name in news:
            log.warning("%s stays with the model that had it first%s", name, self.rivalry(name))
        return [card for card in offered if card.is_among(owners)]

    def allows(self, card: ModelCard) -> bool:
        return card.is_among(self._owners)

    def rivalry(self, name: str) -> str:
        """The end of a sentence about `name`. Empty unless another model is offered under it."""
        if not (rival := self._rivals.get(name)):
            return ""
        found = differences(self._owners[name].parts, "the first", rival.parts, "that one")
        return f"; an instance with another model of that name gets no requests ({found})"
