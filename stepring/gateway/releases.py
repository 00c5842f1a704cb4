"""Lets a job move between daemons of 0.1.0 and later ones, which name one model differently."""

from stepring.gateway.names import ModelCard
from stepring.v1 import executor_pb2 as pb

LAST_SAMPLING_FIELD = 12  # that 0.1.0 knows. It would ignore the others.


def later_options(sampling: pb.Sampling, has_images: bool) -> list[str]:
    later = [field.name for field, _ in sampling.ListFields() if field.number > LAST_SAMPLING_FIELD]
    return later + ["images"] * has_images


class Fingerprints:
    """Remembers what 0.1.0 calls the weights that jobs have run on."""

    def __init__(self) -> None:
        self._sampled: dict[str, str] = {}

    def note(self, card: ModelCard) -> None:
        if card.sampled_weights:
            self._sampled[card.weights] = card.sampled_weights

    def as_known_to(self, card: ModelCard, weights: str) -> str:
        is_same = weights == card.sampled_weights or self._sampled.get(weights) == card.weights
        return card.weights if weights and is_same else weights

    def surer(self, before: str, now: str) -> str:
        """A job that has passed through 0.1.0 keeps the fingerprint that covers every byte."""
        return before if self._sampled.get(before) == now else now
