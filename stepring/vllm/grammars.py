"""Has the daemon compile a request's grammar while the request waits, and the others run."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import grpc

from stepring.client import Client
from stepring.errors import StepringError
from stepring.v1 import executor_pb2 as pb
from stepring.vllm.request_state import RequestState

MAX_CALLS = 32  # they only wait for the daemon, and quick grammars must get past slow ones


class Grammars:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._callers = ThreadPoolExecutor(MAX_CALLS, "stepring-grammar")
        self._sources: dict[RequestState, pb.Grammar] = {}
        self.compiling: dict[RequestState, Future[pb.Grammar]] = {}

    def add(self, req_state: RequestState, source: pb.Grammar) -> None:
        self.drop(req_state)
        self._sources[req_state] = source
        self.compiling[req_state] = self._callers.submit(self._client.compile_grammar, source)

    def drop(self, req_state: RequestState) -> None:
        self._sources.pop(req_state, None)
        if call := self.compiling.pop(req_state, None):
            call.cancel()

    def compile_again(self) -> None:
        """For a daemon that may be of another version. No request is running."""
        for req_state, source in list(self._sources.items()):
            self.add(req_state, source)

    def collect(self) -> Iterator[tuple[RequestState, StepringError]]:
        """Puts each compiled grammar in its request's state, and gives those that were refused."""
        for req_state in [each for each, call in self.compiling.items() if call.done()]:
            try:
                req_state.sampling.grammar.CopyFrom(self.compiling.pop(req_state).result())
            except StepringError as error:
                if error.code == grpc.StatusCode.UNAVAILABLE:
                    self.add(req_state, self._sources[req_state])
                else:
                    yield req_state, error

    def close(self) -> None:
        """After the client, whose closing ends the calls."""
        self._callers.shutdown(cancel_futures=True)
