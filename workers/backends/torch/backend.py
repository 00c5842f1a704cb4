"""The Backend interface over the built-in model."""

from pathlib import Path

import torch
from torch import Tensor

from stepring.v1.executor_pb2 import KvInfo, Sampling
from stepring.v1.worker_pb2 import Findings
from workers import device, memory, sampling
from workers.backends.base import Backend
from workers.backends.torch.attention import Attention
from workers.backends.torch.batch import Batch
from workers.backends.torch.budget import Budget
from workers.backends.torch.config import ModelConfig, read_config
from workers.backends.torch.kv_cache import KvCache, KvShape
from workers.backends.torch.model import Model, activation_bytes, weight_bytes
from workers.backends.torch.weights import Weights
from workers.errors import ConfigError
from workers.sequence import Row, Sampled, Sequence

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DEFAULT_BLOCK_SIZE = 16


class TorchBackend(Backend):
    @classmethod
    def check(cls, findings: Findings) -> None:
        spec, problems = findings.spec, findings.problems
        if spec.tp > 1:
            problems.append(
                f"the torch backend does not support tensor parallelism (tp {spec.tp}). Use --tp 1"
            )
        if spec.backend_options not in ("", "{}"):
            problems.append(
                f"the torch backend takes no options, and got {spec.backend_options}. "
                "Remove --backend-options"
            )
        try:
            stored = read_config(Path(spec.model_dir)).dtype
        except ConfigError as error:
            problems.append(str(error))
            stored = None
        spec.dtype = spec.dtype or (stored if stored and spec.device != "cpu" else "float32")
        if spec.dtype not in _DTYPES:
            problems.append(
                f"the torch backend does not support the dtype {spec.dtype}. "
                f"Set --dtype to one of {', '.join(_DTYPES)}"
            )

    @torch.inference_mode()
    def load(self) -> KvInfo:
        spec, model_dir, dtype = self.spec, Path(self.spec.model_dir), _DTYPES[self.spec.dtype]
        self._device = device.select(spec.device, self.placement.device_id)
        config = read_config(model_dir)
        weights = Weights(model_dir, dtype, self._device)
        block_size = spec.block_size or _DEFAULT_BLOCK_SIZE
        self._shape = KvShape(
            config.num_hidden_layers, block_size, config.kv_heads, config.head_size, dtype
        )
        attention = Attention(config.num_attention_heads, self._shape, self._device)

        budget = self._budget(config, attention)
        budget.check_swap(memory.available_host_bytes())
        size = weight_bytes(config, weights)
        blocks = budget.blocks(size)  # before loading, or the kernel would answer with SIGKILL
        print(f"loading {memory.format_bytes(size)} of {spec.dtype} weights", flush=True)
        self._model = Model(config, weights, attention)
        if spec.device != "cpu":  # its allocator rounds up
            blocks = budget.blocks(max(size, budget.free - device.memory_info(self._device)[0]))
        return self._shape.info(blocks)

    def _budget(self, config: ModelConfig, attention: Attention) -> Budget:
        tokens = self.spec.limits.max_step_tokens
        rows = min(self.spec.limits.max_step_sequences, tokens)
        layers = activation_bytes(config, tokens)
        layers += attention.scratch_bytes(tokens, rows, self.spec.max_model_len)
        logits = rows * config.vocab_size * self._shape.dtype.itemsize
        # A sum, because an allocator may keep what the layers have freed.
        step = layers + logits + sampling.scratch_bytes(rows, config.vocab_size)
        free, total = device.memory_info(self._device)
        workers = self.placement.local_world_size
        return Budget(self.spec, free, total, workers, step, self._shape.block_bytes)

    @torch.inference_mode()
    def allocate(self, device_blocks: int) -> KvInfo:
        self._cache = KvCache(self._shape, device_blocks, self._device)
        self.forward_dummy()
        return self._shape.info(device_blocks)

    @torch.inference_mode()
    def forward(self, rows: list[Row]) -> Sampled:
        batch = Batch.of(rows, self._shape.block_size, self._device)
        hidden = self._model.embed(batch.token_ids)
        self._model.run_layers(hidden, rows, batch, self._cache)
        sequences = [row.sequence for row in rows if row.samples]
        if not sequences:
            return Sampled([])
        logits = self._model.logits(hidden.index_select(0, batch.sampling))
        return sampling.sample(logits, sequences)

    def forward_dummy(self) -> None:
        nobody = Sequence(
            id=0,
            token_ids=[0],
            prompt_length=1,
            computed=0,
            block_ids=[self._cache.spare_block],
            sampling=Sampling(),
            max_length=2,
        )
        self.forward([Row(nobody, 1)])

    def release(self, sequence_ids: list[int]) -> None:
        """This backend keeps nothing about a sequence."""

    def read_blocks(self, block_ids: list[int]) -> Tensor:
        return self._cache.read(block_ids)

    @torch.inference_mode()
    def write_blocks(self, block_ids: list[int], data: Tensor) -> None:
        self._cache.write(block_ids, data)
