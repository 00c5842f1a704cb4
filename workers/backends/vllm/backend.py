"""Runs passes on vLLM's worker.

What imports vLLM is imported late, since vLLM picks its platform from the environment as it loads.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from stepring.v1.executor_pb2 import ImagePrompt, KvInfo, NewSequence, PrepareImagesResponse
from stepring.v1.worker_pb2 import Findings, Spec
from workers.backends.base import Backend
from workers.backends.vllm import checks, environment, weights
from workers.backends.vllm.blocks import RESERVED
from workers.backends.vllm.failures import explained
from workers.backends.vllm.hybrid.states import States
from workers.backends.vllm.kept.taints import Taints
from workers.backends.vllm.quantization import is_quantized
from workers.backends.vllm.scrubber import Scrubber
from workers.backends.vllm.speculation import ProposerDrafter, restate
from workers.backends.vllm.stage.scrubber import StageScrubber
from workers.kept.weights import has_weights
from workers.sampling import Sampler, start_sampler
from workers.sampling.feedback import Feedback
from workers.sampling.pending import Pending
from workers.sequence import Drafts, Row, Sequence, drafts_of, dummy_row

if TYPE_CHECKING:
    from workers.backends.vllm.images.encoder import Encoder
    from workers.backends.vllm.stage.stage import Stage
    from workers.backends.vllm.worker import VllmWorker

_FOR_A_CPU_WORKER = (
    "vllm.v1.worker.cpu_worker",  # first, as it replaces functions that the others bind
    "vllm.distributed.device_communicators.shm_broadcast",
    "vllm.distributed.elastic_ep.elastic_execute",
    "vllm.v1.attention.backends.cpu_attn",
    *(f"{__package__}.{name}" for name in ("hooks", "kept.weights", "lora", "scheduler_output")),
)


class VllmBackend(Backend):
    """vLLM keeps its process groups in globals, so a process can load only one of these."""

    _worker: "VllmWorker"  # from `load` on
    _rows: list[Row]  # of the last pass
    drafter: ProposerDrafter | None = None
    _drafts: Drafts | None = None  # of the last pass, if any row had one
    _verified: tuple[Sequence, ...] = ()  # that pass's sequences then, until they are released
    _states: States | None = None  # if it has layers of linear attention
    _stage: "Stage | None" = None  # of a pipeline
    _encoder: "Encoder | None" = None  # if it takes images
    spare_block = -RESERVED  # the one that pads vLLM's tables

    @classmethod
    def check(cls, findings: Findings) -> None:
        checks.check(findings)

    @classmethod
    def dry_run(cls, findings: Findings, *, is_load_near: bool) -> None:
        spec = findings.spec
        if not is_load_near or (spec.device == "cpu" and is_quantized(spec)):
            cls.preload(spec)
            import_module(f"{__package__}.dry_run").check(findings)

    @classmethod
    def preload(cls, spec: Spec) -> None:
        environment.prepare(spec.device)
        import workers.backends.vllm.worker  # noqa: F401

        # An accelerator's worker class may look at the device as it is imported.
        if spec.device == "cpu":
            for name in _FOR_A_CPU_WORKER:
                import_module(name)
            import_module("vllm.plugins").load_general_plugins()
            if spec.model_config and is_quantized(spec):  # any name imports every method
                import_module("vllm.model_executor.layers.quantization").get_quantization_config(
                    "fp8"
                )

    def load(self) -> KvInfo:
        if not has_weights(self.placement.store, self.spec.weights_version):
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
            if self.spec.pp > 1:
                self._join_pipeline()
            return self._worker.measure()

    def allocate(self, device_blocks: int) -> KvInfo:
        from workers.backends.vllm import hooks
        from workers.backends.vllm.images.encoder import Encoder
        from workers.backends.vllm.scheduler_output import SchedulerOutputBuilder
        from workers.backends.vllm.tails import TailClearer

        with explained(f"start with {device_blocks} KV blocks"):
            self._blocks, kv = self._worker.allocate(device_blocks, self.states)
            self._sampler = (
                start_sampler(self.spec, self.device, self.spec.vocab_size)
                if self.is_last_stage
                else Sampler(self.device, self.spec.vocab_size, max_rows=1)  # it never draws
            )
            lookahead = self.spec.speculation.lookahead_tokens
            self._states = self._worker.states
            self._builder = SchedulerOutputBuilder(kv.block_size, lookahead, self._states)
            taints = Taints(self.placement.store, device_blocks, max(1, self.spec.pp))
            scrubber = StageScrubber if self._stage else Scrubber
            self._scrubber = scrubber(self._blocks, kv.block_size, self.device, taints)
            model_runner = self._worker.wrapper.model_runner
            self._sampler_hook = hooks.SamplerHook(model_runner, self._sampler)
            self._slot_hook = hooks.SlotHook(model_runner)
            if lookahead:
                self.drafter = ProposerDrafter(model_runner, self.spec, self.device)
            hooks.expose_norm_overflow(model_runner)
            hooks.skip_output_copy(model_runner)
            if images := self._worker.images:
                self._encoder = Encoder(model_runner, images.processor, bool(lookahead))
            if not kv.layout.axes:
                self._tails = TailClearer(model_runner, self._blocks, kv.block_size)
            self._try_out(is_opaque=not kv.layout.axes)
            self.kv_found = self._worker.kv_found
        self._worker.freeze()
        return kv

    def check_weights(self, model_dir: Path) -> None:
        self._worker.weights.check(model_dir)

    def update_weights(self, model_dir: Path, version: int) -> None:
        if self._encoder:
            self._encoder.forget()
        with explained("load the new weights"):
            self._worker.weights.update(model_dir, version)

    def settle_weights(self, version: int) -> None:
        self._worker.weights.settle(version)

    def prepare_images(self, prompt: ImagePrompt) -> Future[PrepareImagesResponse]:
        assert self._worker.images
        return self._worker.images.prepare(prompt)

    def place_images(self, new: NewSequence) -> tuple[Any, ...]:
        images = self._worker.images
        return images.place(new) if images else super().place_images(new)

    def sync_dp(self, tokens: int) -> bool:
        return self._worker.any_dp_group_has(tokens)

    def forward(self, rows: list[Row], feedback: Feedback | None = None) -> None:
        self._slot_hook.watched, self._rows = None, rows
        self._before_any_pass()
        self._scrubber.before_forward(rows, feedback)
        if self._states:
            self._states.before_forward(rows)
        if self._encoder:
            self._encoder.before_forward(rows)
        self._restate_around_drafts(rows)
        if feedback:
            self._slot_hook.watched = feedback, self._builder.req_ids(feedback.sequences)
        with self._releasing_all_on_error():
            step = self._builder.build(rows)
            if self._stage:
                self._stage.execute(step, self._builder.by_req_id(row.sequence for row in rows))
            else:
                self._worker.wrapper.execute_model(step)
        self._builder.mark_delivered()

    @torch.inference_mode()
    def logits_after(self, offsets: list[int]) -> torch.Tensor:
        from workers.backends.vllm import hooks

        req_ids = self._builder.req_ids([row.sequence for row in self._rows])
        counts = [row.count for row in self._rows]
        with self._releasing_all_on_error():
            return hooks.logits_after(self._worker.wrapper.model_runner, req_ids, counts, offsets)

    def sample(self, sequences: list[Sequence]) -> Pending:
        if self._stage and not self.is_last_stage:
            self._scrubber.after_sample(sequences, pending := self._stage.expect(len(sequences)))
            return pending
        req_ids, drafts = self._builder.req_ids(sequences), self._drafts
        self._sampler_hook.wanted = sequences, req_ids, drafts
        with self._releasing_all_on_error():
            self._worker.wrapper.sample_tokens(None)
        draw = self._sampler_hook.draw
        pending = Pending(self.device, draw.tokens, draw)
        if self._stage:
            pending = self._stage.hand_back(pending)
        if self.drafter:
            self.drafter.collect(sequences, req_ids)
        if drafts:
            pairs = zip(sequences, drafts, strict=True)
            sequences = [sequence for sequence, draft in pairs for _ in range(1 + len(draft))]
        self._scrubber.after_sample(sequences, pending)
        return pending

    def is_finite(self, row: Row) -> bool:
        is_finite = super().is_finite(row)
        self._clear_spare()
        return is_finite

    def forward_dummy(self) -> None:
        self._before_any_pass()
        if self._states:
            self._states.before_dummy()
        wrapper, is_npu = self._worker.wrapper, self.device.type == "npu"
        # vllm-ascend's dummy pass does not itself wait until its staging buffers have been read.
        with wrapper.model_runner.synchronize_input_prep() if is_npu else nullcontext():
            wrapper.execute_dummy_batch()

    def release(self, sequence_ids: list[int]) -> None:
        self._sampler.release(sequence_ids)
        self._builder.finish(sequence_ids)
        if self._states:
            self._states.release(sequence_ids)
        self._verified = tuple(each for each in self._verified if each.id not in sequence_ids)
        if self.drafter:  # also of a warm-up or a probe, which the engine never hears of
            self.drafter.release(sequence_ids)

    def read_blocks(self, block_ids: list[int]) -> torch.Tensor:
        return self._blocks.read(block_ids)

    def write_blocks(self, block_ids: list[int], data: torch.Tensor) -> None:
        self._scrubber.on_moved(block_ids)
        self._blocks.write(block_ids, data)

    def clear_tail(self, block: torch.Tensor, tokens: int) -> bool:
        if self._tails.works:
            self._tails.clear(block, tokens)
        return self._tails.works

    def _join_pipeline(self) -> None:
        from workers.backends.vllm.stage.stage import Stage

        self._stage = Stage(self._worker.wrapper, self.spec, self.placement.device_id)
        if self.lora:
            self._stage.share_modules(self.lora)

    def _before_any_pass(self) -> None:
        if self._stage:
            self._stage.before_pass()
        if self._worker.late_graphs:
            self._worker.late_graphs.before_pass()

    def _restate_around_drafts(self, rows: list[Row]) -> None:
        """Before a pass with drafts and after one, all tokens are on the host."""
        earlier, self._drafts = self._drafts, drafts_of(rows)
        if earlier or self._drafts:
            sequences = tuple(row.sequence for row in rows)
            requests = self._builder.by_req_id(self._verified + sequences)
            restate(self._worker.wrapper.model_runner, requests)
            self._verified = sequences if self._drafts else ()

    def _try_out(self, *, is_opaque: bool) -> None:
        kept = self._worker.memory
        if not self._worker.hurries:
            if is_opaque:
                lookahead = self.spec.speculation.lookahead_tokens
                self._tails.try_out(self.spare_block, self._warm_up, lookahead)
            else:
                self._warm_up()
            kept.remember(warmed_up=True, clears_tails=is_opaque and self._tails.works)
        elif is_opaque:
            self._tails.works = kept.facts["clears_tails"]
        self._clear_spare()

    def _clear_spare(self) -> None:
        zeros = torch.zeros(1, self._blocks.block_bytes, dtype=torch.uint8)
        self._blocks.write([self.spare_block], zeros)

    def _warm_up(self) -> None:
        """vLLM's own can leave out attention, whose kernels may refuse the model."""
        self.run([dummy_row([0], [self.spare_block])])
        self.release([0])

    @contextmanager
    def _releasing_all_on_error(self) -> Iterator[None]:
        """The worker may have taken in any part of the step. It will be told all again."""
        try:
            yield
        except BaseException:
            self.release(self._builder.sequence_ids)
            raise
