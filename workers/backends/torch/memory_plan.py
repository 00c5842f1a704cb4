"""Divides a device's memory among the weights, the largest step and the KV cache."""

import math
from dataclasses import dataclass

from stepring.v1.worker_pb2 import Spec
from workers.backends.torch.config import ModelConfig
from workers.backends.torch.model import Part
from workers.backends.torch.shard import Shard
from workers.backends.torch.vocabulary import matrix_count
from workers.backends.torch.weights import Weights
from workers.distributed.groups import Groups
from workers.errors import ConfigError, OutOfMemoryError
from workers.platform.memory import format_bytes

_RUNTIME_BYTES = 512 << 20  # for what an accelerator's libraries allocate on first use


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    spec: Spec
    free: int  # on the device, before loading
    total: int
    local_workers: int
    step: int  # the temporaries of the largest step
    block: int  # this rank's slice of one
    pools: int

    @property
    def fraction(self) -> float:
        return self.spec.memory_fraction or (0.5 if self.spec.device == "cpu" else 0.9)

    @property
    def allowed(self) -> int:
        if self.spec.device == "cpu":  # one memory holds every worker and its swap space
            share = self.free // self.local_workers - self.spec.swap_bytes
            return max(0, int(self.fraction * share))
        return max(0, min(int(self.fraction * self.total), self.free - _RUNTIME_BYTES))

    @property
    def spare(self) -> int:
        """What the fraction leaves. LoRA adapters may take it."""
        if self.spec.device == "cpu":
            return self.free // self.local_workers - self.spec.swap_bytes - self.allowed
        return self.free - _RUNTIME_BYTES - self.allowed

    def check_swap(self, host_free: int) -> None:
        if self.local_workers * self.spec.swap_bytes > host_free:
            raise OutOfMemoryError(
                f"not enough memory for {self.local_workers} x "
                f"{format_bytes(self.spec.swap_bytes)} of swap space: the host has "
                f"{format_bytes(host_free)} available. Lower --swap-gib"
            )

    def blocks(self, weights: int) -> int:
        """What the spec asks for, or else as many as fit beside `weights` bytes."""
        spare = 1  # the dummy batch's
        fitting = min((self.allowed - weights - self.step) // self.block - spare, 2**32 - 1)
        wanted = self._wanted()
        if fitting >= max(wanted, 1):
            return wanted or fitting

        remedies = ["raise --memory-fraction"] if self.fraction < 1 else []
        if self.spec.device == "cpu" and self.spec.swap_bytes:
            remedies.append("lower --swap-gib")
        if weights >= self.allowed:
            lacking = "the weights"
            remedies += ["set --dtype bfloat16"] if self.spec.dtype == "float32" else []
            remedies.append("use a smaller model")
        elif fitting < (self.pools if self.spec.kv_blocks else 1):
            lacking = "a step and one KV block"
            remedies.append("lower --max-step-tokens, --max-step-sequences or --max-model-len")
        elif self.spec.kv_blocks:
            lacking = f"{self.spec.kv_blocks} KV blocks, since only {fitting // self.pools} fit"
            remedies.insert(0, f"lower --kv-blocks to {fitting // self.pools}")
        else:
            room = fitting * self.block
            lacking = f"{format_bytes(self.spec.kv_bytes)} of KV, since {format_bytes(room)} fit"
            remedies.insert(0, f"lower --kv-gib to {room * 10**6 // 2**30 / 10**6}")
        raise OutOfMemoryError(
            f"not enough memory on {self.spec.device} for {lacking}: the weights take "
            f"{format_bytes(weights)}, the largest step {format_bytes(self.step)} and a block "
            f"{self.block} bytes. Of {format_bytes(self.free)} available, --memory-fraction "
            f"{self.fraction:g} gives this worker {format_bytes(self.allowed)}. "
            f"Free some memory, or {', or '.join(remedies)}"
        )

    def _wanted(self) -> int:
        """kv_blocks counts whole blocks on each device, and a block id names a slice of one."""
        if 0 < self.spec.kv_bytes < self.block:
            raise ConfigError(
                f"--kv-gib gives {self.spec.kv_bytes} bytes, and one KV block takes {self.block}. "
                "Raise --kv-gib"
            )
        return self.spec.kv_blocks * self.pools or self.spec.kv_bytes // self.block


def weight_bytes(
    config: ModelConfig, weights: Weights, shard: Shard, part: Part | None = None
) -> int:
    """The most that a Model will hold, known before any tensor is read."""
    held, has_ends = part or Part(range(config.num_hidden_layers))
    sparse, layers = len(config.sparse_layers.intersection(held)), len(held)
    rows = matrix_count(config, weights) * len(shard.vocabulary) + 1 if has_ends else 0
    # Two norms, two biases, and the gains of the query and key heads come to a few rows more.
    rows += layers * (2 * sum(map(len, shard.heads)) * config.head_size + 8)
    rows += (layers - sparse) * 3 * len(shard.mlp_width)
    rows += sparse * (config.num_local_experts + 3 * len(shard.experts) * len(shard.expert_width))
    # Each row may have an element of a bias.
    return rows * (config.hidden_size + 1) * weights.matrix_itemsize


def activation_bytes(config: ModelConfig, shard: Shard, groups: Groups, tokens: int) -> int:
    """The most that a layer holds at once. Counted in float32, which norms use in any case."""
    hidden, own = config.hidden_size, math.ceil(tokens / groups.cp.size)
    heads = 8 * len(shard.heads.queries) + 4 * len(shard.heads.kv)
    widest = own * max(heads * config.head_size, 3 * len(shard.mlp_width))
    if config.sparse_layers:  # one expert may get every token of every DP group
        routed = groups.mesh.size * math.ceil(tokens / groups.dp.size)
        each = 5 * hidden + 3 * len(shard.expert_width) + 8 * config.num_local_experts
        widest = max(widest, routed * each)
    return 4 * ((tokens + 4 * own) * hidden + widest)
