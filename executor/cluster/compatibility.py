"""What the nodes of an instance must have in common. Pure functions."""

import hashlib
import json
from collections.abc import Mapping

from executor.config.settings import Settings
from executor.plan import VERSION, Plan
from stepring.v1 import cluster_pb2, executor_pb2, layerwise_pb2, lora_pb2, peer_pb2, worker_pb2

# From the messages themselves, so that nobody can change one and forget a version number.
_FILES = executor_pb2, worker_pb2, cluster_pb2, layerwise_pb2, lora_pb2, peer_pb2
_MESSAGES = b"".join(each.DESCRIPTOR.serialized_pb for each in _FILES)
PROTOCOL = f"{VERSION}+{hashlib.sha256(_MESSAGES).hexdigest()[:8]}"
CONFIG = "the model's "
WEIGHTS = CONFIG + "weights' fingerprint"
NOT_THE_MODEL = ("transformers_version", "_name_or_path")
MEMORY = ("kv_blocks", "kv_gib", "memory_fraction", "swap_gib")
MAX_NAMED = 4
MAX_VALUE = 80


def model_facts(plan: Plan) -> dict[str, str]:
    return {
        CONFIG + key: json.dumps(value, sort_keys=True)
        for key, value in plan.model.config.items()
        if key not in NOT_THE_MODEL
    }


def facts_of(plan: Plan) -> dict[str, str]:
    """In the order in which differences are named."""
    settings, spec = plan.settings, plan.spec
    facts: dict[str, object] = {
        "protocol": PROTOCOL,
        **model_facts(plan),
        "nodes": settings.nodes,
        **plan.topology.sizes,
        "thinking's start and stop": (spec.thinking.start_token_id, spec.thinking.stop_token_id),
        "early_stopping_text": list(spec.thinking.early_stop_token_ids),
        "backend": spec.backend,
        "backend_options": json.dumps(settings.backend_options, sort_keys=True),
        "device": spec.device,
        "dtype": spec.dtype,
        "overlap": spec.overlap,
        "kv_transport": settings.kv_transport,
        "block_size": spec.block_size or "the default",
        "max_loras": spec.max_loras,
        "max_lora_rank": spec.max_lora_rank,
        "max_model_len": spec.max_model_len,
        "max_step_tokens": spec.limits.max_step_tokens,
        "max_step_sequences": spec.limits.max_step_sequences,
    }
    if settings.is_layerwise:
        facts |= {key: getattr(settings, key) for key in ("role", "first_layers", "last_layers")}
    return {key: str(value) for key, value in facts.items()}


def memory_of(settings: Settings) -> dict[str, str]:
    return {key: str(value) for key in MEMORY if (value := getattr(settings, key))}


def disagreement(
    ours: Mapping[str, str], our_model: str, our_weights: str, hello: cluster_pb2.Hello
) -> str:
    """Names the fields in which a slave differs from the master, with both values."""
    theirs, node = dict(hello.facts), f"node {hello.node}"
    if our_weights and hello.weights and theirs == ours:
        ours = {WEIGHTS: our_weights}
        theirs = dict.fromkeys(ours, hello.weights)
    found = differences(ours, "the master", theirs, node)
    if CONFIG in found and hello.model != our_model:
        return f"model is {hello.model} on {node} and {our_model} on the master; {found}"
    return found


def differences(ours: Mapping[str, str], us: str, theirs: Mapping[str, str], them: str) -> str:
    keys = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
    if "protocol" in keys:
        keys = ["protocol"]
    parts = (
        f"{key} is {_shown(theirs, key)} on {them} and {_shown(ours, key)} on {us}"
        for key in keys[:MAX_NAMED]
    )
    return "; ".join(parts) + (", and more differs" if keys[MAX_NAMED:] else "")


def _shown(facts: Mapping[str, str], key: str) -> str:
    return facts.get(key, "unset")[:MAX_VALUE]
