"""What images take of a device's memory, beside what vLLM measures."""

from typing import Any

from stepring.v1.worker_pb2 import Spec

# Of the vision tower, for a model whose config does not say.
_USUAL_MERGE, _USUAL_WIDTH = 4, 1280


def reserved_bytes(spec: Spec, model_runner: Any) -> int:
    """vLLM's own largest pass has the tower's activations, and one budget of its output."""
    if not spec.limits.max_images:
        return 0
    model, budget = model_runner.model_config, model_runner.mm_budget.get_encoder_budget()
    vision = getattr(model.hf_config, "vision_config", None)
    levels = 1 + len(getattr(vision, "deepstack_visual_indexes", None) or ())
    # The encoder's cache, and the parts that a pass reads.
    values = (budget + spec.limits.max_step_tokens) * levels * model.get_hidden_size()
    if spec.device != "cpu":
        return int(values * model.dtype.itemsize)
    # Nothing is measured there, and the host's memory is the device's.
    merge = getattr(vision, "spatial_merge_size", getattr(model.hf_config, "scale_factor", None))
    width = getattr(vision, "hidden_size", _USUAL_WIDTH)
    per_patch = 8 * width + 2 * getattr(vision, "intermediate_size", 4 * width)
    values += budget * (levels * model.get_hidden_size() + (merge or _USUAL_MERGE) ** 2 * per_patch)
    return int(values * model.dtype.itemsize + spec.limits.image_cache_bytes)
