"""Runs passes on vLLM's worker.

What imports vLLM is imported late, since vLLM picks its platform from the environment as it loads.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING

import torch

from stepring.v1.executor_pb2 import KvInfo
from stepring.v1.worker_pb2 import Findings, Spec
from workers.backends.base import Backend
from workers.backends.vllm import checks, environment, weights
from workers.backends.vllm.blocks import RESERVED
from workers.backends.vllm.failures import explained
from workers.backends.vllm.scrubber import Scrubber
from workers.sampling import start_sampler
from workers.sampling.feedback import Feedback
from workers.sampling.pending import Pending
from workers.sequence import Row, Sequence, dummy_row

if TYPE_CHECKING:
    from workers.backends.vllm.worker import VllmWorker


class VllmBackend(Backend):
    """vLLM keeps its process groups in globals, so a process can load only one of these."""

    _worker: "VllmWorker"  # from `load` on
    spare_block = -RESERVED  # the one that pads vLLM's tables

    @classmethod
    def check(cls, findings: Findings) -> None:
        checks.check(findings)

    @classmethod
    def preload(cls, spec: Spec) -> None:
        environment.prepare(spec.device)
        import workers.backends.vllm.worker  # noqa: F401

        # An accelerator's worker class may look at the device as it is imported.
        if spec.device == "cpu":
            import_module("vllm.v1.worker.cpu_worker")

    def load(self) -> KvInfo:
        weights.verify(self.spec, self.placement)
        environment.prepare(self.spec.device)
        environment.join(self.spec, self.placement)
        from workers.backends.vllm.lora import VllmLoraSlots
        from workers.backends.vllm.worker import VllmWorker

        with explained("load the model"):
            self._worker = VllmWorker(self.spec, self.placement)
            self.device = self._worker.device
            if self.spec.max_loras:
                self.lora = VllmLoraSlots(self._worker.wrapper)
            return self._worker.measure()

    def allocate(self, device_blocks: int) -> KvInfo:
        from workers.backends.vllm import hooks
        from workers.backends.vllm.scheduler_output import SchedulerOutputBuilder
        from workers.backends.vllm.tails import TailClearer

        with explained(f"start with {device_blocks} KV blocks"):
            self._blocks, kv = self._worker.allocate(device_blocks)
            self._sampler = start_sampler(self.spec, self.device, self.spec.vocab_size)
            self._builder = SchedulerOutputBuilder(kv.block_size)
            self._scrubber = Scrubber(self._blocks, kv.block_size, self.device)
            model_runner = self._worker.wrapper.model_runner
            self._sampler_hook = hooks.SamplerHook(model_runner, self._sampler)
            self._slot_hook = hooks.SlotHook(model_runner)
            hooks.expose_norm_overflow(model_runner)
            hooks.skip_output_copy(model_runner)
            if kv.layout.axes:
                self._warm_up()
            else:
                self._tails = TailClearer(model_runner, self._blocks, kv.block_size)
                self._tails.try_out(self._warm_up)
        self._worker.freeze()
        return kv

    def sync_dp(self, tokens: int) -> bool:
        return self._worker.any_dp_group_has(tokens)

    def forward(self, rows: list[Row], feedback: Feedback | None = None) -> None:
        self._slot_hook.watched = None
        self._scrubber.before_forward(rows, feedback)
        if feedback:
            self._slot_hook.watched = feedback, self._builder.req_ids(feedback.sequences)
        with self._releasing_all_on_error():
            self._worker.wrapper.execute_model(self._builder.build(rows))
        self._builder.mark_delivered()

    def sample(self, sequences: list[Sequence]) -> Pending:
        self._sampler_hook.wanted = sequences, self._builder.req_ids(sequences)
        with self._releasing_all_on_error():
            self._worker.wrapper.sample_tokens(None)
        draw = self._sampler_hook.draw
        pending = Pending(self.device, draw.tokens, draw)
        self._scrubber.after_sample(sequences, pending)
        return pending

    def is_finite(self, row: Row) -> bool:
        is_finite = super().is_finite(row)
        zeros = torch.zeros(1, self._blocks.block_bytes, dtype=torch.uint8)
        self._blocks.write([self.spare_block], zeros)
        return is_finite

    def forward_dummy(self) -> None:
        wrapper, is_npu = self._worker.wrapper, self.device.type == "npu"
        # vllm-ascend's dummy pass does not itself wait until its staging buffers have been read.
        with wrapper.model_runner.synchronize_input_prep() if is_npu else nullcontext():
            wrapper.execute_dummy_batch()

    def release(self, sequence_ids: list[int]) -> None:
        self._sampler.release(sequence_ids)
        self._builder.finish(sequence_ids)

    def read_blocks(self, block_ids: list[int]) -> torch.Tensor:
        return self._blocks.read(block_ids)

    def write_blocks(self, block_ids: list[int], data: torch.Tensor) -> None:
        self._scrubber.on_moved(block_ids)
        self._blocks.write(block_ids, data)

    def clear_tail(self, block: torch.Tensor, tokens: int) -> bool:
        if self._tails.works:
            self._tails.clear(block, tokens)
        return self._tails.works

    def _warm_up(self) -> None:
        """vLLM's own can leave out attention, whose kernels may refuse the model."""
        self.run([dummy_row([0], [0])])
        self.release([0])

    @contextmanager
    def _releasing_all_on_error(self) -> Iterator[None]:
        """The worker may have taken in any part of the step. It will be told all again."""
        try:
            yield
        except BaseException:
            self.release(self._builder.sequence_ids)
            raise
