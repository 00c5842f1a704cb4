"""The Backend's methods, each handed to the part that does the work."""

from importlib import import_module
from typing import TYPE_CHECKING

import torch

from stepring.v1.executor_pb2 import KvInfo, Sampling
from stepring.v1.worker_pb2 import Findings, Spec
from workers.backends.base import Backend
from workers.backends.vllm import checks, environment, weights
from workers.backends.vllm.blocks import KvBlocks
from workers.backends.vllm.failures import explained
from workers.sampling import Sampler
from workers.sampling.feedback import Feedback
from workers.sampling.pending import Pending
from workers.sequence import Row, Sequence

if TYPE_CHECKING:
    from workers.backends.vllm.scheduler_output import SchedulerOutputBuilder
    from workers.backends.vllm.worker import VllmWorker


class VllmBackend(Backend):
    """vLLM keeps its process groups in globals, so a process can load only one of these."""

    _worker: "VllmWorker"  # from `load` on
    _steps: "SchedulerOutputBuilder"  # from `allocate` on
    _blocks: KvBlocks

    @classmethod
    def check(cls, findings: Findings) -> None:
        checks.check(findings)

    @classmethod
    def preload(cls, spec: Spec) -> None:
        environment.prepare(spec.device)
        import_module("workers.backends.vllm.worker")
        # An accelerator's worker class may look at the device as it is imported.
        if spec.device == "cpu":
            import_module("vllm.v1.worker.cpu_worker")

    def load(self) -> KvInfo:
        weights.verify(self.spec, self.placement)
        environment.prepare(self.spec.device)
        environment.join(self.spec, self.placement)
        # vLLM picks its platform as it is imported, from the environment set up above.
        from workers.backends.vllm.lora import VllmLoraSlots
        from workers.backends.vllm.worker import VllmWorker

        with explained("load the model"):
            self._worker = VllmWorker(self.spec, self.placement)
            self.device = self._worker.device
            if self.spec.max_loras:
                self.lora = VllmLoraSlots(self._worker.wrapper)
            return self._worker.measure()

    def allocate(self, device_blocks: int) -> KvInfo:
        from workers.backends.vllm.scheduler_output import SchedulerOutputBuilder

        with explained(f"start with {device_blocks} KV blocks"):
            self._blocks, kv = self._worker.allocate(device_blocks)
            sampler = Sampler(
                self.device, self.spec.vocab_size, self.spec.limits.max_step_sequences
            )
            print(sampler.warm_up(getattr(torch, self.spec.dtype)), flush=True)
            self._steps = SchedulerOutputBuilder(
                self._worker.wrapper, sampler, self.device, kv.block_size
            )
            # vLLM's own warm-up can leave out attention, whose kernels may refuse the model.
            self.run([Row(Sequence(0, [0], 1, 0, [0], Sampling(), 2), 1)])
            self.release([0])
        self._worker.freeze()
        return kv

    def sync_dp(self, tokens: int) -> bool:
        return self._worker.any_dp_group_has(tokens)

    def forward(self, rows: list[Row], feedback: Feedback | None = None) -> None:
        self._steps.forward(rows, feedback)

    def sample(self, sequences: list[Sequence]) -> Pending:
        return self._steps.sample(sequences)

    def forward_dummy(self) -> None:
        self._steps.forward_dummy()

    def release(self, sequence_ids: list[int]) -> None:
        self._steps.release(sequence_ids)

    def read_blocks(self, block_ids: list[int]) -> torch.Tensor:
        return self._blocks.read(block_ids)

    def write_blocks(self, block_ids: list[int], data: torch.Tensor) -> None:
        self._blocks.write(block_ids, data)
