"""The names that a daemon offers, from what it says of itself."""

from dataclasses import replace

from stepring.gateway.names import ModelCard
from stepring.identity.parts import in_order
from stepring.scheduler.request import longest_sequence
from stepring.v1 import executor_pb2 as pb


def cards_of(info: pb.Info, boot_id: int) -> dict[str, ModelCard]:
    model, thinking, parts = info.model, info.model.thinking, in_order(info.model.identity_parts)
    first_weights = model.first_weights_fingerprint or model.weights_fingerprint
    sampled = model.sampled_fingerprint
    card = ModelCard(
        name=model.name,
        base=model.name,
        max_model_len=model.max_model_len,
        room=longest_sequence(info),
        # An older daemon's fingerprint leaves the dtype out.
        identity=f"{model.weights_fingerprint} {model.dtype}",
        origin=f"{first_weights} {model.dtype}",
        boot_id=boot_id,
        parts=parts,
        weights=model.weights_fingerprint,
        sampled_origin=sampled and f"{sampled} {model.dtype}",
        sampled_weights=sampled if model.weights_fingerprint == first_weights else "",
        vocab_size=model.vocab_size,
        max_images=info.limits.max_images,
        no_images=info.no_images,
        eos_token_ids=tuple(model.eos_token_ids),
        thinking_ids=(thinking.start_token_id, thinking.stop_token_id)
        if model.HasField("thinking")
        else None,
    )
    return {model.name: card} | {
        each.name: replace(
            card,
            name=each.name,
            identity=f"{card.identity} {each.digest}",
            origin=f"{card.origin} {each.digest}",
            sampled_origin=sampled and f"{card.sampled_origin} {each.digest}",
            parts=parts | {"the adapter's digest": each.digest},
        )
        for each in info.adapters
    }
