"""What the nodes of an instance must have in common. Their identities are compared apart."""

import hashlib
import json

from executor.config.settings import Settings
from executor.plan import VERSION, Plan
from stepring.identity.folder import Loader, ModelFolder
from stepring.identity.parts import CONFIG, Parts, differences
from stepring.v1 import cluster_pb2, executor_pb2, layerwise_pb2, lora_pb2, peer_pb2, worker_pb2

# From the messages themselves, so that nobody can change one and forget a version number.
_FILES = executor_pb2, worker_pb2, cluster_pb2, layerwise_pb2, lora_pb2, peer_pb2
_MESSAGES = b"".join(each.DESCRIPTOR.serialized_pb for each in _FILES)
PROTOCOL = f"{VERSION}+{hashlib.sha256(_MESSAGES).hexdigest()[:8]}"
MEMORY = ("kv_blocks", "kv_gib", "memory_fraction", "swap_gib")


def facts_of(plan: Plan) -> dict[str, str]:
    """In the order in which differences are named."""
    settings, spec = plan.settings, plan.spec
    facts: dict[str, object] = {
        "protocol": PROTOCOL,
        # Ahead of the identity, so that a node with another model does not download it first.
        **ModelFolder(plan.model.folder, Loader("torch")).config_keys(),
        "nodes": settings.nodes,
        **plan.topology.sizes,
        "backend": spec.backend,
        "backend_options": json.dumps(settings.backend_options, sort_keys=True),
        "device": spec.device,
        "dtype": spec.dtype,
        "overlap": spec.overlap,
        # The default goes by a node's processor, and then no DP group has a second rank.
        "speculate": settings.speculate or "the default",
        "draft_tokens": settings.draft_tokens or "the default",
        "draft_model's config": hashlib.sha256(spec.draft_model_config.encode()).hexdigest()[:8],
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


def disagreement(facts: Parts, identity: Parts, model: str, hello: cluster_pb2.Hello) -> str:
    """Names the fields in which a slave differs from the master, with both values."""
    node = f"node {hello.node}"
    found = differences(facts, "the master", hello.facts, node)
    is_of_the_model = CONFIG in found
    if not found and identity and hello.identity.parts:
        found = differences(identity, "the master", hello.identity.parts, node)
        is_of_the_model = bool(found)
    if is_of_the_model and hello.model != model:
        return f"model is {hello.model} on {node} and {model} on the master; {found}"
    return found
