"""The torch backend as one side of a layerwise pair: it holds some layers, and runs them apart."""

from enum import IntEnum

import torch
from torch import Tensor

from stepring.v1.worker_pb2 import Findings, Spec
from workers import kernels
from workers.backends.torch.backend import TorchBackend
from workers.backends.torch.batch import Batch
from workers.backends.torch.checks import DTYPES
from workers.backends.torch.config import ModelConfig, model_config
from workers.backends.torch.model import Part, overflows_norm
from workers.platform.tensors import to_device, upload
from workers.sequence import Row


class Stage(IntEnum):
    FRONT = 1
    MIDDLE = 2
    BACK = 3


class SplitBackend(TorchBackend):
    """Hidden states enter and leave as bytes, whole, and the same on every rank of a DP group."""

    @classmethod
    def check(cls, findings: Findings) -> None:
        super().check(findings)
        if findings.problems:
            return
        spec, config = findings.spec, model_config(findings.spec)
        first, last = spec.split.first_layers, spec.split.last_layers
        if first + last >= config.num_hidden_layers:
            findings.problems.append(
                f"--first-layers {first} and --last-layers {last} leave the cloud none of the "
                f"model's {config.num_hidden_layers} layers. Lower them, or use a deeper model"
            )
        # The last quarter of a message is for the block tables.
        fitting = spec.limits.max_message_bytes * 3 // 4 // _token_bytes(config, spec)
        if fitting < spec.limits.max_step_tokens:
            findings.notes.append(
                f"a step takes at most {fitting} tokens, not the {spec.limits.max_step_tokens} of "
                "--max-step-tokens: their hidden states must fit in one message"
            )
            spec.limits.max_step_tokens = fitting

    @property
    def token_bytes(self) -> int:
        return _token_bytes(self.config, self.spec)

    @torch.inference_mode()
    def front(self, rows: list[Row]) -> tuple[Batch, bytes]:
        batch = self._make_batch(rows)
        return batch, self._packed(self._run(Stage.FRONT, self._model.embed(batch), batch), batch)

    @torch.inference_mode()
    def middle(self, rows: list[Row], data: bytes) -> bytes:
        batch = self._make_batch(rows)
        return self._packed(self._run(Stage.MIDDLE, self._unpacked(data, batch), batch), batch)

    @torch.inference_mode()
    def back(self, batch: Batch, data: bytes) -> None:
        """`sample` follows."""
        hidden = self._run(Stage.BACK, self._unpacked(data, batch), batch)
        self._compute_logits(batch, hidden)

    @torch.inference_mode()
    def dummy(self, stage: Stage) -> None:
        """Enters the collectives of the stage's layers, and changes no block."""
        batch = self._make_batch(self._dummy_rows())
        self._run(stage, self._unpacked(bytes(self.token_bytes), batch), batch)

    @torch.inference_mode()
    def latest_stage(self, stage: int) -> int:
        """Of the stages that the mesh's ranks name."""
        return int(self.groups.mesh.all_gather(upload([stage], self.device)).max())

    def forward_dummy(self) -> None:
        """Through this side's layers alone."""
        if self.spec.split.is_edge:
            super().forward_dummy()
        else:
            self.dummy(Stage.MIDDLE)

    @torch.inference_mode()
    def is_finite(self, row: Row) -> bool:
        """In this side's layers alone. A cloud has no embedding, and starts from a sine wave."""
        if self.spec.split.is_edge:
            return super().is_finite(row)
        batch, dtype = self._make_batch([row]), DTYPES[self.spec.dtype]
        wave = torch.arange(row.count * self.config.hidden_size).sin().view(row.count, -1)
        hidden = self._run(Stage.MIDDLE, self._own(wave.to(dtype), batch), batch)
        return not (hidden.isnan().any() or overflows_norm(hidden).any())

    def _choose_part(self, config: ModelConfig) -> Part:
        layers, split = range(config.num_hidden_layers), self.spec.split
        if split.is_edge:
            return Part([*layers[: split.first_layers], *layers[-split.last_layers :]])
        return Part(layers[split.first_layers : -split.last_layers], has_ends=False)

    def _run(self, stage: Stage, hidden: Tensor, batch: Batch) -> Tensor:
        first = self.spec.split.first_layers
        runs = {Stage.FRONT: slice(first), Stage.BACK: slice(first, None)}
        cos_sin = self._model.cos_sin(batch)
        self._model.run_layers(hidden, cos_sin, batch, self._cache, runs.get(stage, slice(None)))
        return hidden

    def _packed(self, own: Tensor, batch: Batch) -> bytes:
        """Empty on all but the DP group's first rank, which is the one that sends it."""
        hidden = self.groups.cp.all_gather(own).flatten(0, 1)[: len(batch.token_ids)]
        hidden = hidden.to(DTYPES[self.spec.dtype])
        return b"" if self.groups.dp.index else hidden.cpu().view(torch.uint8).numpy().tobytes()

    def _unpacked(self, data: bytes, batch: Batch) -> Tensor:
        flat = torch.frombuffer(bytearray(data), dtype=DTYPES[self.spec.dtype])
        return self._own(flat.view(len(batch.token_ids), self.config.hidden_size), batch)

    def _own(self, hidden: Tensor, batch: Batch) -> Tensor:
        dtype = kernels.activation_dtype(self.device, hidden.dtype)
        return batch.own(to_device(hidden.to(dtype), self.device))


def _token_bytes(config: ModelConfig, spec: Spec) -> int:
    return config.hidden_size * DTYPES[spec.dtype].itemsize
