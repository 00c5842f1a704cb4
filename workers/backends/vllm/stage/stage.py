"""Runs vLLM's worker as a stage: it passes the hidden states on, and the last hands tokens back.

The tokens return through the hosts, since every rank's engine needs them there. So the model runner
is told each row's tokens, and hands none back itself.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any

from vllm.distributed import get_pp_group
from vllm.distributed.utils import get_pp_indices
from vllm.v1.core.sched.output import SchedulerOutput

from stepring.v1.executor_pb2 import Logprobs
from stepring.v1.worker_pb2 import Spec
from workers.backends.vllm.kept.patching import replaced
from workers.backends.vllm.speculation import restate
from workers.backends.vllm.stage.link import StageLink
from workers.errors import ConfigError
from workers.lora.files import ModuleShape
from workers.lora.slots import LoraSlots
from workers.platform.device import set_device
from workers.sampling.pending import Pending
from workers.sequence import Sequence


class Stage:
    def __init__(self, wrapper: Any, spec: Spec, device_id: int) -> None:
        """All stages of a pipeline must come here together, once their models are loaded."""
        self._wrapper, self._runner, self._link = wrapper, wrapper.model_runner, StageLink()
        self._thread = ThreadPoolExecutor(1, "tokens", set_device, (spec.device, device_id))
        # As launched here, vLLM would have every stage wait for the logits of each pass.
        self._runner.broadcast_pp_output = False
        self._runner._pp_broadcast_prev_sampled_token_ids = lambda tokens: None
        group, model = get_pp_group(), self._runner.model_config
        layers = get_pp_indices(model.get_total_num_hidden_layers(), group.rank_in_group, spec.pp)
        _check_partition(self._link.gather(layers))
        print(f"stage {group.rank_in_group} has layers {layers[0]} to {layers[1] - 1}", flush=True)
        if not group.is_first_rank and spec.device == "cpu":
            # Only a dummy pass makes these, and vLLM's start on a cpu may have none.
            self._runner.intermediate_tensors = self._runner.model.make_empty_intermediate_tensors(
                batch_size=self._runner.max_num_tokens, dtype=model.dtype, device="cpu"
            )

    def share_modules(self, slots: LoraSlots[Any]) -> None:
        """An adapter is checked against the whole model, and vLLM takes this stage's part of it."""
        stages = self._link.gather(dict(slots.modules))
        slots.modules = {name: ModuleShape(*each[name]) for each in stages for name in each}

    def before_pass(self) -> None:
        """It overwrites the buffers that the last one's inputs came from and its states go from."""
        if not self._runner.use_async_scheduling:  # vLLM then counts on an idle device
            Pending(self._runner.device).wait()
        while self._wrapper._pp_send_work:
            self._wrapper._pp_send_work.pop().wait()

    def execute(self, step: SchedulerOutput, requests: dict[str, Sequence]) -> None:
        restate(self._runner, requests)
        # The worker sends to the next stage only under an executor of vLLM's own.
        with replaced(self._runner.parallel_config, "distributed_executor_backend", "mp"):
            self._wrapper.execute_model(step)

    def hand_back(self, drawn: Pending) -> Pending:
        """On the last stage. It does not wait."""

        def send() -> list[int]:
            self._link.send_tokens(token_ids := drawn.token_ids())
            return token_ids

        return _Shared(drawn, self._thread.submit(send))

    def expect(self, count: int) -> Pending:
        """On the others, in the place of sampling. It does not wait."""
        launched = Pending(self._runner.device)

        def receive() -> list[int]:
            launched.wait()
            return self._link.receive_tokens(count)

        return _Shared(launched, self._thread.submit(receive))


class _Shared(Pending):
    """A pass, which is done once its tokens have gone from the last stage to this one or to all."""

    def __init__(self, own: Pending, token_ids: Future[list[int]]) -> None:
        self.tokens = None
        self._own, self._token_ids = own, token_ids

    @property
    def is_done(self) -> bool:
        return self._token_ids.done()

    def wait(self) -> None:
        self._token_ids.result()  # as long as gloo's own deadline allows

    def token_ids(self) -> list[int]:
        return self._token_ids.result()

    def logprobs(self) -> dict[int, Logprobs]:
        self.wait()
        return self._own.logprobs()


def _check_partition(stages: list[list[int]]) -> None:
    """Each node reads the variable by itself."""
    has_gap = any(before[1] != after[0] for before, after in pairwise(stages))
    if has_gap or any(end <= first for first, end in stages):
        layers = ", ".join(f"[{first}, {end})" for first, end in stages)
        raise ConfigError(
            f"the stages would run the layers {layers}. Give VLLM_PP_LAYER_PARTITION at least one "
            "layer for each stage and the same value on every node, or unset it"
        )
