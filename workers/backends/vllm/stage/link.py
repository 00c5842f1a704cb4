"""A stage's traffic on the host, over the gloo group that vLLM has for the ranks of a pipeline."""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.distributed.parallel_state import TensorMetadata

from workers.errors import WorkerError

HEADER_BYTES = 2048
_HEADERS, _TOKENS = 1, 2  # tags. With 0, vLLM sends the tensors that are on the host


class StageLink:
    """Headers travel on the main thread, and tokens on one other."""

    def __init__(self) -> None:
        self._group = group = get_pp_group()
        self._sending: list[Any] = []
        # Ahead of the hidden states, vLLM would send a pickle, and wait for the next stage to ask.
        group.send_object, group.recv_object = self._send_header, self._receive_header

    def send_tokens(self, token_ids: list[int]) -> None:
        """From the last stage. The first is served first, since the next pass waits for it."""
        group, tokens = self._group, torch.tensor(token_ids, dtype=torch.int64)
        for work in [dist.isend(tokens, to, group.cpu_group, _TOKENS) for to in group.ranks[:-1]]:
            assert work
            work.wait()

    def receive_tokens(self, count: int) -> list[int]:
        tokens = torch.empty(count, dtype=torch.int64)
        dist.recv(tokens, self._group.last_rank, self._group.cpu_group, _TOKENS)
        return tokens.tolist()

    def gather(self, value: object) -> list[Any]:
        """Each stage's, through JSON."""
        text = json.dumps(value).encode()
        size = max(int(each) for each in self._all_gather(torch.tensor([len(text)])))
        return [_parse(each) for each in self._all_gather(_padded(text, size))]

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in self._group.ranks]
        dist.all_gather(parts, tensor, group=self._group.cpu_group)
        return parts

    def _send_header(self, entries: list[tuple[str, TensorMetadata]], dst: int) -> None:
        forms = [
            (name, each.device, str(each.dtype).removeprefix("torch."), each.size)
            for name, each in entries
        ]
        if len(text := json.dumps(forms).encode()) > HEADER_BYTES:
            raise WorkerError(f"the model hands too many tensors to the next stage: {len(forms)}")
        while self._sending:
            self._sending.pop().wait()
        header, group = _padded(text, HEADER_BYTES), self._group
        self._sending.append(dist.isend(header, group.ranks[dst], group.cpu_group, _HEADERS))

    def _receive_header(self, src: int) -> list[tuple[str, TensorMetadata]]:
        header = torch.empty(HEADER_BYTES, dtype=torch.uint8)
        dist.recv(header, self._group.ranks[src], self._group.cpu_group, _HEADERS)
        return [
            (name, TensorMetadata(device, getattr(torch, dtype), torch.Size(size)))
            for name, device, dtype, size in _parse(header)
        ]


def _padded(text: bytes, size: int) -> Tensor:
    return torch.frombuffer(bytearray(text.ljust(size)), dtype=torch.uint8)


def _parse(text: Tensor) -> Any:
    return json.loads(text.numpy().tobytes())
