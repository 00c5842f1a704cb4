"""The instances that are struck, and their settings."""

from dataclasses import dataclass

SETTINGS = {
    "backend": "tests.chaos.backend:ChaosBackend",
    "device": "cpu",
    "dtype": "float32",
    "model_name": "chaos",
    # Few enough for preemptions, and room on the host for some of those.
    "block_size": 8,
    "kv_blocks": 30,
    "swap_gib": 2**-14,
    "max_model_len": 256,
    "speculate": "ngram",
    "draft_tokens": 7,
    "step_timeout": 2,
    "fault_grace": 1,
    "keepalive": 1,
}
VLLM = {
    "backend": "tests.chaos.backend:ChaosVllmBackend",
    "block_size": 32,  # the least that its attention takes on a cpu
    "kv_blocks": 16,
    "swap_gib": 2**-13,
    "step_timeout": 5,
    "freeze_timeout": 3,
}
# The double takes much longer over a pass.
QUEUED = {"device": "cuda", "step_timeout": 5}


@dataclass(frozen=True)
class Layout:
    name: str
    family: str
    sizes: dict
    backend: str = "torch"
    has_plugin: bool = False  # `vllm serve` is its scheduler

    @property
    def settings(self):
        return SETTINGS | (VLLM if self.backend == "vllm" else {}) | self.sizes

    @property
    def has_slave(self):
        return "nodes" in self.sizes

    @property
    def has_prefill(self):
        return "role" in self.sizes

    @property
    def is_queued(self):
        return "device" in self.sizes

    @property
    def parts(self):
        """What it has beside a master, of which some faults need one."""
        scheduler = "plugin" if self.has_plugin else "reference"
        return {
            None,
            self.backend,
            scheduler,
            "slave" * self.has_slave,
            "prefill" * self.has_prefill,
        }


PD = {"role": "decode", "kv_pull_timeout": 1}
LAYOUTS = (
    Layout("tp", "llama", {"tp": 2}),
    Layout("dp", "llama", {"dp": 2, "overlap": True}),
    Layout("dp-ep", "mixtral", {"dp": 2, "ep": 2}),
    Layout("pd", "llama", PD | {"tp": 2}),
    Layout("nodes-tp", "llama", {"nodes": 2, "tp": 2}),
    Layout("nodes-dp", "llama", {"nodes": 2, "dp": 2}),
    Layout("vllm-tp", "llama", {"tp": 2, "overlap": True}, "vllm"),
    Layout("vllm-pd", "llama", PD, "vllm"),
    Layout("plugin", "llama", {"overlap": True}, "vllm", has_plugin=True),
)
