"""From settings to what the workers are told. Pure functions."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from executor.config.settings import Settings
from executor.config.topology import Topology
from executor.errors import Fault
from executor.model.config import Model
from stepring.channel import MAX_MESSAGE_BYTES
from stepring.v1 import executor_pb2 as pb
from stepring.v1.worker_pb2 import Partition, Spec, Split, TransferSpec

VERSION = version("stepring")
HEARTBEATS_TO_MISS = 8
REQUESTS_FOR_A_BATCH = 4  # two steps, and a cleanup before each


@dataclass(frozen=True)
class Plan:
    """What a node will run. The spec has passed its checks."""

    settings: Settings
    model: Model
    topology: Topology
    spec: Spec


def make_spec(settings: Settings, model: Model, topology: Topology) -> Spec:
    """For this node's workers. Meshes are alike, so the first one's groups stand for all."""
    mesh, sizes = topology.meshes[0], topology.sizes
    return Spec(
        tp=sizes["tp"],
        dp=sizes["dp"] if topology.lockstep else 1,
        pp=sizes["pp"],
        cp=sizes["cp"],
        sp=sizes["sp"],
        ep=sizes["ep"],
        etp=sizes["etp"],
        groups={
            kind: Partition(groups=[Partition.Group(ranks=g) for g in groups if g[0] in mesh])
            for kind, groups in topology.groups.items()
        },
        nodes=len({topology.rank_infos[rank].node for rank in mesh}),
        model_dir=str(model.folder),
        model_config=json.dumps(model.config),
        thinking=model.thinking,
        eos_token_ids=model.eos_token_ids,
        vocab_size=model.vocab_size,
        vocabulary=model.vocabulary,
        max_model_len=model.max_model_len,
        role=settings.role,
        backend=settings.backend or "",
        backend_options=json.dumps(settings.backend_options, sort_keys=True),
        device=settings.device or "",
        device_ids=[rank_info.device_id for rank_info in topology.on_node(settings.node_rank)],
        bind_cpus=settings.bind_cpus,
        keep_memory=settings.keep_memory,
        overlap=settings.overlap,
        heartbeat_seconds=settings.freeze_timeout / HEARTBEATS_TO_MISS,
        profile_dir=settings.profile_dir or "",
        dtype=settings.dtype or "",
        block_size=settings.block_size or 0,
        kv_blocks=settings.kv_blocks or 0,
        kv_bytes=math.ceil((settings.kv_gib or 0) * 2**30),
        memory_fraction=settings.memory_fraction or 0,
        swap_bytes=int(settings.swap_gib * 2**30),
        transfer=TransferSpec(
            transport=settings.kv_transport,
            mooncake_protocol=settings.mooncake_protocol or "",
            host=settings.kv_host or "",
            port=settings.kv_port or 0,
            tls_cert=settings.tls_cert or "",
            tls_key=settings.tls_key or "",
            tls_ca=settings.tls_ca or "",
        ),
        split=_split(settings),
        speculation=pb.Speculation(
            method=settings.speculate or "", draft_tokens=settings.draft_tokens or 0
        ),
        draft_model_dir="" if settings.speculate == "off" else settings.draft_model or "",
        max_images=settings.max_images,
        max_loras=settings.lora_slots,
        lora_modules=settings.lora_modules,
        max_lora_rank=settings.max_lora_rank,
        limits=pb.Limits(
            max_message_bytes=MAX_MESSAGE_BYTES,
            max_step_sequences=settings.max_step_sequences,
            max_step_tokens=settings.max_step_tokens,
            max_steps_in_flight=max(16, REQUESTS_FOR_A_BATCH * (settings.pp + 1)),
            max_iterations=64,
            max_live_sequences=16384,
            max_logprobs=20,
            max_grammar_bytes=2**19,
            max_grammar_seconds=2,
            max_grammar_memory_bytes=2**28,
            max_grammar_token_seconds=0.025,
            max_logit_bias=1024,
            max_bad_word_tokens=4096,
            overlapping_steps=_overlapping_steps(settings),
        ),
    )


def _overlapping_steps(settings: Settings) -> int:
    if settings.role == "edge":
        return settings.overlapping_steps
    return settings.pp + 1 if settings.pp > 1 else 0  # one is on its way back to the first stage


def _split(settings: Settings) -> Split | None:
    first, last, is_edge = settings.first_layers, settings.last_layers, settings.role == "edge"
    split = Split(is_edge=is_edge, first_layers=first, last_layers=last)
    return split if settings.is_layerwise else None


def merge_capacity(ranks: Sequence[pb.KvInfo]) -> pb.KvInfo:
    """What every rank can afford. The layout is rank 0's, as ranks may hold unequal shards."""
    first = ranks[0]
    for rank, other in enumerate(ranks):
        if other.block_size != first.block_size:
            raise Fault(
                f"ranks disagree on the block size: {first.block_size} on rank 0, "
                f"{other.block_size} on rank {rank}"
            )
    return pb.KvInfo(
        block_size=first.block_size,
        device_blocks=min(each.device_blocks for each in ranks),
        host_blocks=min(each.host_blocks for each in ranks),
        layout=first.layout,
        states=min(each.states for each in ranks),
    )


def make_info(plan: Plan) -> pb.Info:
    """All but what only a load can tell: the KV cache and the model's identity."""
    settings, model, spec, sizes = plan.settings, plan.model, plan.spec, plan.topology.sizes
    return pb.Info(
        model=pb.ModelInfo(
            name=settings.model_name or settings.model,
            architecture=model.architecture,
            thinking=model.thinking,
            dtype=spec.dtype,
            vocab_size=model.vocab_size,
            max_model_len=model.max_model_len,
            eos_token_ids=model.eos_token_ids,
        ),
        limits=spec.limits,
        no_images=spec.no_images,
        backend=spec.backend,
        overlap=spec.overlap,
        speculation=spec.speculation if spec.speculation.draft_tokens else None,
        device=spec.device,
        dp_groups=sizes["dp"],
        role=pb.Role.Value(f"ROLE_{settings.role.upper()}"),
        parallel=pb.ParallelInfo(
            **{name: size for name, size in sizes.items() if name != "dp"}, nodes=settings.nodes
        ),
    )
