"""Guards against what only graphs and queued work do, on stand-ins for an accelerator's runner."""

from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from stepring.v1.worker_pb2 import Spec
from workers.sequence import dummy_row


def test_a_first_row_takes_no_graph_of_a_decode():
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    from workers.backends.vllm.hybrid.states import States

    runner, row = MagicMock(), dummy_row([0], [0])
    runner.compilation_config.static_forward_context["layer"].kv_cache = [torch.ones(4, 2)]
    runner._determine_batch_execution_and_padding = GPUModelRunner._is_uniform_decode
    states, one_token = States(runner, ["layer"]), (1, 1, 1, 1)
    states.before_forward([row])
    assert not runner._determine_batch_execution_and_padding(*one_token)
    assert runner._determine_batch_execution_and_padding(*one_token, force_uniform_decode=True)
    states.before_forward([row])
    assert runner._determine_batch_execution_and_padding(*one_token)


def test_features_that_a_replayed_graph_left_reach_no_later_pass():
    from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration as Model

    from workers.backends.vllm.images.encoder import Encoder

    model, runner = Model.__new__(Model), MagicMock()
    vars(model).update(deepstack_num_level=2, deepstack_input_embeds=list(torch.zeros(2, 8, 4)))
    runner.get_model.return_value = model
    runner.mm_budget.get_encoder_budget.return_value = 8
    Encoder(runner, None, reads_ahead=False)
    model._set_deepstack_input_embeds(torch.ones(2, 3, 4))
    runner._execute_mm_encoder(None)
    assert not any(each.any() for each in model._get_deepstack_input_embeds(8).tensors.values())


@pytest.mark.parametrize("overlap", [False, True])
def test_a_stage_waits_for_its_device_where_vllm_guards_no_inputs(overlap):
    from workers.backends.vllm.stage import stage

    runner, event = MagicMock(use_async_scheduling=overlap), MagicMock()
    runner.model_config.get_total_num_hidden_layers.return_value = 2
    with (
        patch.object(stage, "StageLink"),
        patch.object(stage, "get_pp_group", lambda: MagicMock(rank_in_group=0)),
        patch("workers.sampling.pending.record_event", lambda _: event),
    ):
        wrapper = SimpleNamespace(model_runner=runner, _pp_send_work=[])
        stage.Stage(wrapper, Spec(device="cuda", pp=2), 0).before_pass()
    assert event.synchronize.called != overlap
