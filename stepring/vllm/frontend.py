"""Checks requests in vLLM's front end, and has its HTTP server say why one has failed.

vLLM gives an executor no say there, so two methods of its InputProcessor are wrapped, one of
AsyncLLM, and the stream of /v1/responses. Engines with another executor are left as they are.
"""

import copy
import dataclasses
import functools
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.executor.abstract import Executor

from stepring.vllm.executor import RemoteExecutor
from stepring.vllm.image_inputs import ImageInputs
from stepring.vllm.options import check_options
from stepring.vllm.requests import check_input, check_params, check_size
from stepring.vllm.scheduler_state import INVALID

_SERVING = "vllm.entrypoints.openai.engine.serving"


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
                _end_responses_with_the_cause()
        init(self, vllm_config, *args, **kwargs)
        if self.uses_stepring and self.supports_mm_inputs:
            ImageInputs(self.renderer, vllm_config)

    @functools.wraps(process_inputs)
    def checked_inputs(
        self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not getattr(self, "uses_stepring", False):
            return process_inputs(self, request_id, prompt, params, *args, **kwargs)
        check_params(params)
        # The daemon judges these two. vLLM would compile the grammar on the server's event loop,
        # with another library.
        rest = copy.copy(params)
        rest.structured_outputs = rest.thinking_token_budget = None
        request = process_inputs(self, request_id, prompt, rest, *args, **kwargs)
        whole, vocab_size = request.sampling_params, self.model_config.get_vocab_size()
        if params.structured_outputs:
            # Made anew, to fail here: a tool parser may have added a second kind to it.
            whole.structured_outputs = dataclasses.replace(params.structured_outputs)
        whole.thinking_token_budget = params.thinking_token_budget
        whole.skip_reading_prefix_cache |= whole.prompt_logprobs is not None
        check_input(request, vocab_size)
        check_size(whole, vocab_size, self.structured_outputs_config)
        return request

    InputProcessor.__init__ = checked_init
    InputProcessor.process_inputs = checked_inputs


@functools.cache
def _name_the_cause() -> None:
    """vLLM answers only "Internal server error", even for a request that was at fault."""
    from vllm.entrypoints.openai.engine.protocol import GenerationError
    from vllm.v1.engine.async_llm import AsyncLLM

    generate = AsyncLLM.generate

    async def raising(results: Any) -> AsyncIterator[Any]:
        async with aclosing(results):  # which aborts the request's other choices
            async for result in results:
                for output in result.outputs:
                    if output.finish_reason == "error" and (cause := output.stop_reason):
                        if cause.startswith(INVALID):
                            raise VLLMValidationError(cause.removeprefix(INVALID))
                        raise GenerationError(cause)
                yield result

    @functools.wraps(generate)
    def with_cause(self: Any, *args: Any, **kwargs: Any) -> Any:
        results = generate(self, *args, **kwargs)
        return raising(results) if self.input_processor.uses_stepring else results

    AsyncLLM.generate = with_cause


@functools.cache
def _end_responses_with_the_cause() -> None:
    """vLLM has no error event for a stream of /v1/responses, and would drop the connection."""
    from openai.types.responses import ResponseErrorEvent
    from vllm.entrypoints.openai.engine.protocol import GenerationError
    from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses

    stream = OpenAIServingResponses.responses_stream_generator

    class FailedError(Exception):
        """Gets past vLLM's handler, which fails to make an event of a GenerationError."""

    async def watched(results: Any) -> AsyncIterator[Any]:
        try:
            async with aclosing(results):
                async for result in results:
                    yield result
        except VLLMValidationError as error:
            raise FailedError("invalid_request_error", str(error)) from None
        except GenerationError as error:
            raise FailedError("server_error", str(error)) from None

    async def ending(events: Any) -> AsyncIterator[Any]:
        count = 0
        try:
            async with aclosing(events):
                async for event in events:
                    count += 1
                    yield event
        except FailedError as failure:
            code, why = failure.args
            yield ResponseErrorEvent(type="error", code=code, message=why, sequence_number=count)

    @functools.wraps(stream)
    def with_error_event(
        self: Any, request: Any, params: Any, results: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.input_processor.uses_stepring:
            return stream(self, request, params, results, *args, **kwargs)
        return ending(stream(self, request, params, watched(results), *args, **kwargs))

    OpenAIServingResponses.responses_stream_generator = with_error_event
