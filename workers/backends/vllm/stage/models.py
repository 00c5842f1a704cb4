"""Which models cannot have their layers divided as the stages would."""

from vllm.config import VllmConfig
from vllm.distributed.utils import get_pp_indices

from workers.errors import ConfigError


def refuse_short_first_stage(config: VllmConfig) -> None:
    """Only the first has an image's features. vLLM also checks VLLM_PP_LAYER_PARTITION here."""
    model, stages = config.model_config, config.parallel_config.pipeline_parallel_size
    _, layers = get_pp_indices(model.get_total_num_hidden_layers(), 0, stages)
    vision = getattr(model.hf_config, "vision_config", None)
    needed = len(getattr(vision, "deepstack_visual_indexes", None) or ())
    if stages > 1 and layers < needed:
        raise ConfigError(
            f"with --pp {stages}, the first stage would have only {layers} of the {needed} layers "
            "that take an image's features. Lower --pp, or move layers with VLLM_PP_LAYER_PARTITION"
        )
