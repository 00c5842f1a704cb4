"""Refuses options in vLLM's front end, the only place that can fail one request with a message.

vLLM gives an executor no say there, so two methods of its InputProcessor are wrapped. Engines with
another executor are left as they are.
"""

import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.executor.abstract import Executor

from stepring.vllm.executor import RemoteExecutor
from stepring.vllm.options import check_options
from stepring.vllm.requests import check_input, check_params


def uses_stepring(config: VllmConfig) -> bool:
    return issubclass(Executor.get_class(config), RemoteExecutor)


def guard_frontend() -> None:
    init, process_inputs = InputProcessor.__init__, InputProcessor.process_inputs

    @functools.wraps(init)
    def checked_init(self: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        self.uses_stepring = uses_stepring(vllm_config)
        if self.uses_stepring:
            check_options(vllm_config)
        init(self, vllm_config, *args, **kwargs)

    @functools.wraps(process_inputs)
    def checked_inputs(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not getattr(self, "uses_stepring", False):
            return process_inputs(self, request_id, prompt, params, *args, **kwargs)
        # First, or vLLM would compile a grammar only to have it refused.
        check_params(params)
        request = process_inputs(self, request_id, prompt, params, *args, **kwargs)
        check_input(request, self.model_config.get_vocab_size())
        return request

    InputProcessor.__init__ = checked_init
    InputProcessor.process_inputs = checked_inputs
