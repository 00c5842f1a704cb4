"""The refusals that need vLLM's view of the model. A dry run and a worker both make them."""

from vllm.config import VllmConfig
from vllm.config.model import try_match_architecture_defaults

from workers.backends.vllm.cache import refuse_unpaged
from workers.backends.vllm.failures import POOLING
from workers.backends.vllm.hybrid.layers import refuse_stages_without_kv
from workers.backends.vllm.stage.models import refuse_short_first_stage
from workers.errors import ConfigError


def refuse_unservable(config: VllmConfig) -> None:
    model = config.model_config
    # Told to generate, vLLM would take LlamaForSequenceClassification for LlamaForCausalLM.
    for name in set(model.architectures) - model.registry.get_supported_archs():
        match try_match_architecture_defaults(name):
            case _, ("pooling", _):
                raise ConfigError(POOLING)
    refuse_unpaged(model)
    refuse_short_first_stage(config)
    if model.is_hybrid:
        refuse_stages_without_kv(config)
    media = model.multimodal_config
    if media and media.get_limit_per_prompt("image") and model.is_mm_prefix_lm:
        raise ConfigError(
            "this model's image tokens attend to later ones, which a chunk or a shared prefix "
            "would cut off. Leave out --max-images"
        )
