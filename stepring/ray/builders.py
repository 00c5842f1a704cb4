"""The builders, which take the arguments of Ray's own."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, ImportString, ValidationError, model_validator
from ray import serve

from stepring.gateway.app import MAX_REQUESTS
from stepring.ray.config import ConfigModel, LLMConfig, Options, deep_merge
from stepring.ray.deployments import Ingress, PDProxy, ingress_app
from stepring.ray.replica import Replica

Parsed = TypeVar("Parsed", bound=ConfigModel)


class ProxyClsConfig(ConfigModel):
    proxy_cls: ImportString[type[PDProxy]] = PDProxy
    proxy_extra_kwargs: Options = Field(default_factory=dict)


class IngressClsConfig(ConfigModel):
    ingress_cls: ImportString[type[Ingress]] = Ingress
    ingress_extra_kwargs: Options = Field(default_factory=dict)


class IngressArgs(ConfigModel):
    ingress_cls_config: IngressClsConfig = IngressClsConfig()
    ingress_deployment_config: Options = Field(default_factory=dict)

    def bind(self, configs: list[LLMConfig], behind: list[serve.Application]) -> serve.Application:
        cls = self.ingress_cls_config.ingress_cls
        options = _merged(cls.get_deployment_options(configs), self.ingress_deployment_config)
        deployment = serve.deployment(serve.ingress(ingress_app)(cls)).options(**options)
        extra = self.ingress_cls_config.ingress_extra_kwargs
        return deployment.bind(llm_deployments=behind, **extra)


class LLMServingArgs(IngressArgs):
    llm_configs: Annotated[list[LLMConfig], Field(min_length=1)]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len({config.model_id for config in self.llm_configs}) < len(self.llm_configs):
            raise ValueError("llm_configs has a model_id twice; use num_replicas for more of one")
        if any(config.engine_kwargs.get("kv_transfer_config") for config in self.llm_configs):
            raise ValueError("kv_transfer_config needs build_pd_openai_app")
        return self


class PDServingArgs(IngressArgs):
    prefill_config: LLMConfig
    decode_config: LLMConfig
    proxy_cls_config: ProxyClsConfig = ProxyClsConfig()
    proxy_deployment_config: Options = Field(default_factory=dict)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        prefill, decode = self.prefill_config, self.decode_config
        if prefill.model_id != decode.model_id:
            raise ValueError(
                f"the model ids must match, but prefill_config has {prefill.model_id!r} and "
                f"decode_config {decode.model_id!r}"
            )
        for name, config in ("prefill_config", prefill), ("decode_config", decode):
            if config.engine_kwargs.get("kv_transfer_config") is None:
                raise ValueError(f"{name} needs engine_kwargs.kv_transfer_config")
        return self


def build_openai_app(args: Mapping[str, Any]) -> serve.Application:
    """Ingress → a deployment for each of `llm_configs`."""
    parsed = _parse(LLMServingArgs, args)
    configs = parsed.llm_configs
    return parsed.bind(configs, [_replicas(config, "standard") for config in configs])


def build_pd_openai_app(args: Mapping[str, Any]) -> serve.Application:
    """Ingress → P/D proxy → the deployments of `prefill_config` and `decode_config`."""
    parsed = _parse(PDServingArgs, args)
    prefill, decode = parsed.prefill_config, parsed.decode_config
    cls = parsed.proxy_cls_config.proxy_cls
    options = _merged(cls.get_deployment_options(prefill, decode), parsed.proxy_deployment_config)
    proxy = (
        serve.deployment(cls)
        .options(**options)
        .bind(
            prefill_server=_replicas(prefill, "prefill"),
            decode_server=_replicas(decode, "decode"),
            **parsed.proxy_cls_config.proxy_extra_kwargs,
        )
    )
    return parsed.bind([prefill, decode], [proxy])


def _replicas(config: LLMConfig, role: str) -> serve.Application:
    settings = config.settings(role)
    defaults = {
        "name": f"{role.capitalize()}:{config.model_id.replace('/', '--')}",
        "ray_actor_options": config.actor_options(settings),
        # The scheduler batches them; Ray's default of 5 would starve it.
        "max_ongoing_requests": MAX_REQUESTS,
    }
    deployment = serve.deployment(Replica).options(**_merged(defaults, config.deployment_config))
    prefix_caching = config.engine_kwargs.get("enable_prefix_caching") is not False
    return deployment.bind(settings, prefix_caching)


def _merged(defaults: Options, given: Options) -> Options:
    if isinstance(given.get("num_replicas"), int):  # Ray refuses both at once
        defaults = {key: value for key, value in defaults.items() if key != "autoscaling_config"}
    return deep_merge(defaults, given)


def _parse(shape: type[Parsed], args: Mapping[str, Any]) -> Parsed:
    try:
        return shape.model_validate(args)
    except ValidationError as errors:
        problems = []
        for error in errors.errors():
            unknown = error["type"] == "extra_forbidden"
            why = "stepring does not support it" if unknown else error["msg"]
            where = ".".join(map(str, error["loc"])) or "args"
            problems.append(f"{where}: {why.removeprefix('Value error, ')}")
        raise ValueError("\n".join(problems)) from None
