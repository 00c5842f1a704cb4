"""What a model with a vision tower needs before vLLM builds a stage of it."""

from vllm.config import ModelConfig, VllmConfig
from vllm.distributed.utils import get_pp_indices

from workers.errors import ConfigError


def admit_stages(config: VllmConfig) -> None:
    """Raises a ConfigError if its layers cannot be divided so."""
    model, stages = config.model_config, config.parallel_config.pipeline_parallel_size
    if stages == 1:
        return
    _, layers = get_pp_indices(model.get_total_num_hidden_layers(), 0, stages)
    vision = getattr(model.hf_config, "vision_config", None)
    if layers < (needed := len(getattr(vision, "deepstack_visual_indexes", None) or ())):
        raise ConfigError(
            f"with --pp {stages}, the first stage would have {layers} layers, and this model adds "
            f"an image's features to its first {needed}. Lower --pp, or move layers with "
            "VLLM_PP_LAYER_PARTITION"
        )
    is_supported = model.registry.is_pp_supported_model

    def is_inner_or_supported(architectures: list[str], of: ModelConfig) -> bool:
        """vLLM asks again for the language model inside, and fails if that has no name."""
        return not architectures or bool(is_supported(architectures, of))

    model.registry.is_pp_supported_model = is_inner_or_supported
