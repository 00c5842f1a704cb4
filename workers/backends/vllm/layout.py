"""Which of stepring's layouts vLLM's own groups can express."""

from collections.abc import Iterator
from typing import Any

from stepring.v1.worker_pb2 import Spec


def problems(spec: Spec, config: dict[str, Any]) -> Iterator[str]:
    """`config` is the spec's model_config."""
    for name, size in ("cp", spec.cp), ("sp", spec.sp):
        if size > 1:
            yield (
                f"--backend vllm cannot run --{name} {size}: it drives only vLLM's tensor, data, "
                f"pipeline and expert parallelism. Use --{name} 1, or --backend torch"
            )
    yield from _head_problems(spec.tp, config)
    if spec.ep * spec.etp > 1:
        yield from _expert_problems(spec, config)


def _head_problems(tp: int, config: dict[str, Any]) -> Iterator[str]:
    heads = _number(config, "num_attention_heads")
    kv_heads = _number(config, "num_key_value_heads") or heads

    def splits(ranks: int) -> bool:
        # With more ranks than KV heads, each KV head is copied to several ranks.
        return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)

    if heads and not splits(tp):
        sizes = ", ".join(str(ranks) for ranks in range(1, heads + 1) if splits(ranks))
        yield (
            f"vLLM cannot split {heads} attention heads over {kv_heads} KV heads evenly among "
            f"{tp} ranks. Use a --tp of {sizes}, or --backend torch"
        )


def _expert_problems(spec: Spec, config: dict[str, Any]) -> Iterator[str]:
    ranks = spec.ep * spec.etp
    experts = _number(config, "num_local_experts", "num_experts", "n_routed_experts")
    width = _number(config, "moe_intermediate_size", "intermediate_size")
    if spec.device == "cpu" and spec.dp > 1:
        # Its communicator has no all_gatherv.
        yield (
            f"vLLM on cpu cannot share experts among the groups of --dp {spec.dp}. "
            f"Use --dp 1 --tp {ranks} --etp {ranks}, or --backend torch"
        )
    elif spec.device == "cpu" and spec.ep > 1:
        # Its kernels ignore which experts a rank holds.
        yield (
            f"vLLM on cpu has no expert parallelism, so it cannot run --ep {spec.ep}. "
            f"Use --ep 1 --etp {ranks}, or --backend torch"
        )
    elif spec.ep > 1 and spec.etp > 1:
        yield (
            f"vLLM cannot combine --ep {spec.ep} with --etp {spec.etp}. "
            f"Use --ep {ranks} --etp 1, --ep 1 --etp {ranks}, or --backend torch"
        )
    elif width % spec.etp:
        yield (
            f"vLLM cannot split an expert's width of {width} evenly for --etp {spec.etp}. "
            "Use a number of ranks that divides it, or --backend torch"
        )
    elif spec.device == "npu" and experts % spec.ep:
        yield (
            f"vllm-ascend cannot deal {experts} experts evenly for --ep {spec.ep}. "
            f"Use a number of ranks that divides them, or --ep 1 --etp {ranks}"
        )


def _number(config: dict[str, Any], *names: str) -> int:
    """The first that the model gives; 0 if none."""
    return next((config[name] for name in names if isinstance(config.get(name), int)), 0)
