"""Says why a sequence's numbers are not finite, probes for such numbers, and clears them."""

import torch

from stepring.v1 import executor_pb2 as pb
from workers.backends.base import Backend
from workers.engine.dp_sync import DpSync
from workers.sequence import Adapter, Row, Sequence

PROBE_TOKENS = 8
_PROBE_ID = -1  # a scheduler's are not negative
_CHUNK_BYTES = 16 << 20  # bounds the temporaries on the device


def refusal(sequence: Sequence, dtype: str, tokens: int) -> pb.Error:
    where = f"sequence {sequence.id}: after {tokens} tokens"
    message = f"{where}, {_cause(sequence.adapter, dtype)}"
    return pb.Error(code=pb.CODE_DATA_LOSS, message=message, sequence_id=sequence.id)


def probe(backend: Backend, dp_sync: DpSync, block_size: int) -> str:
    """Runs a short prompt on the model, and with each adapter. Gives the first cause, or ""."""
    spec, causes = backend.spec, []
    count = min(PROBE_TOKENS, block_size, spec.limits.max_step_tokens, spec.max_model_len - 1)
    token_ids = [spec.vocab_size * (index + 1) // (count + 1) for index in range(count)]
    # To the end, since ranks may differ in what they find, and must not in their passes.
    for adapter in (None, *(backend.adapters[name] for name in sorted(backend.adapters))):
        table = [backend.spare_block]
        sequence = Sequence(_PROBE_ID, token_ids, count, 0, table, pb.Sampling(), count + 1)
        sequence.adapter = adapter
        dp_sync.announce(count)
        if not backend.is_finite(Row(sequence, count)):
            causes.append(_cause(adapter, spec.dtype))
    return causes[0] if causes else ""


def make_finite(backend: Backend, kv: pb.KvInfo, block_ids: list[int]) -> None:
    """A pass that was broken off can leave NaN behind a block's tokens, where vLLM reads too."""
    dtype = getattr(torch, kv.layout.dtype, torch.uint8)
    each = max(1, _CHUNK_BYTES // kv.layout.block_bytes)
    for start in range(0, len(block_ids) if dtype.is_floating_point else 0, each):
        some = block_ids[start : start + each]
        data = backend.read_blocks(some).cpu()
        values = data.view(dtype)
        # torch has no such test for the 8-bit types.
        if not (is_finite := (values.float() if dtype.itemsize == 1 else values).isfinite()).all():
            data.view(len(some), -1, dtype.itemsize)[~is_finite] = 0
            backend.write_blocks(some, data)


def _cause(adapter: Adapter | None, dtype: str) -> str:
    subject, remedy = "the model's numbers", "Check the weights and the device"
    if adapter:
        subject = f"the numbers of the model with the adapter {adapter.name!r}"
        remedy = "Check the adapter's weights and lora_alpha"
    if dtype == "float16":
        remedy = "float16 overflows at 65504: try --dtype bfloat16"
    return f"{subject} are not finite (NaN or infinity). {remedy}"
