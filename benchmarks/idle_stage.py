"""The vllm backend as a pipeline's stage, on the timed device.

The hidden states carry the time at which the stage before will have made them, and a pass starts no
sooner. So a host may run ahead of its device, as it does where a stream orders the transfers.
"""

import os
from typing import Any

import torch

from benchmarks import idle_device
from benchmarks.idle_device import DEVICE, LOG_VARIABLE, record_event
from benchmarks.idle_vllm import put_on_device
from stepring.v1.executor_pb2 import KvInfo
from workers.backends.vllm import VllmBackend
from workers.sampling import pending

PASS_VARIABLE = "IDLE_DEVICE_PASS_SECONDS"


class TimedStage(VllmBackend):
    def allocate(self, device_blocks: int) -> KvInfo:
        os.environ[LOG_VARIABLE] += str(self.placement.rank)
        idle_device.PASS_SECONDS = float(os.environ[PASS_VARIABLE])
        pending.record_event = record_event
        runner = self._worker.wrapper.model_runner
        put_on_device(runner)
        self._states_out = runner.model.make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=torch.float32, device="cpu"
        )
        self._states_out["hidden_states"].fill_(1)
        runner._model_forward = self._run_layers
        return super().allocate(device_blocks)

    def _run_layers(self, positions: torch.Tensor, intermediate_tensors: Any, **_: object) -> Any:
        if intermediate_tensors is not None:
            DEVICE.busy_until = max(DEVICE.busy_until, float(_ready_at(intermediate_tensors)))
        DEVICE.launch_pass(len(positions))
        states = self._states_out[: len(positions)]
        _ready_at(states).fill_(DEVICE.busy_until)
        return states["hidden_states"] if self.is_last_stage else states


def _ready_at(states: Any) -> torch.Tensor:
    place: torch.Tensor = states["residual"][0, :2].view(torch.float64)
    return place
