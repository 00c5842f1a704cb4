"""Refuses options in vLLM's front end, the only place that can fail one request with a message.

vLLM gives an executor no say there, so two methods of its InputProcessor are wrapped. Engines with
another executor are left as they are. Its HTTP server is also made to say why a request has failed.
"""

import functools
import sys
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.executor.abstract import Executor

from stepring.vllm.executor import RemoteExecutor
from stepring.vllm.options import check_options
from stepring.vllm.requests import check_input, check_params

_SERVING = "vllm.entrypoints.openai.engine.serving"
# The only cause that an engine with this executor has.
_NOT_FINITE = (
    "the model's numbers are not finite (NaN or infinity) for this request; "
    "the server's log says more"
)


def uses_stepring(config: VllmConfig) -> bool:
    return issubclass(Executor.get_class(config), RemoteExecutor)


def guard_frontend() -> None:
    init, process_inputs = InputProcessor.__init__, InputProcessor.process_inputs

    @functools.wraps(init)
    def checked_init(self: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        self.uses_stepring = uses_stepring(vllm_config)
        if self.uses_stepring:
            check_options(vllm_config)
            if _SERVING in sys.modules:  # it is slow to import, and only a server needs it
                _name_the_cause()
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


@functools.cache
def _name_the_cause() -> None:
    """vLLM answers only "Internal server error"."""
    serving = sys.modules[_SERVING]
    raise_if_error = serving.OpenAIServing._raise_if_error

    @functools.wraps(raise_if_error)
    def with_cause(self: Any, finish_reason: str | None, request_id: str) -> None:
        if finish_reason == "error" and self.input_processor.uses_stepring:
            raise serving.GenerationError(_NOT_FINITE)
        raise_if_error(self, finish_reason, request_id)

    serving.OpenAIServing._raise_if_error = with_cause
