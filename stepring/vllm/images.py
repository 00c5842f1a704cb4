"""Has the daemon prepare a request's images while the request waits, and the others run."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import grpc

from stepring.client import Client
from stepring.errors import StepringError
from stepring.v1 import executor_pb2 as pb
from stepring.vllm.request_state import RequestState

MAX_CALLS = 4


class Images:
    """Workers keep only so many, so a long queue's images are prepared as it moves up."""

    def __init__(self, client: Client, dp_group: int) -> None:
        self._client, self._dp_group = client, dp_group
        self._callers = ThreadPoolExecutor(MAX_CALLS, "stepring-images")
        # Oldest first, and with no call until it is their turn.
        self.unprepared: dict[RequestState, Future[pb.PrepareImagesResponse] | None] = {}
        self._cached_bytes: dict[RequestState, int] = {}  # of those that have no output yet

    def add(self, req_state: RequestState) -> None:
        self.unprepared[req_state] = None

    def drop(self, req_state: RequestState) -> None:
        self._cached_bytes.pop(req_state, None)
        if call := self.unprepared.pop(req_state, None):
            call.cancel()

    def advance(self, limits: pb.Limits) -> Iterator[tuple[RequestState, StepringError]]:
        """Gives those that were refused. After any other failure, the workers catch up."""
        if not self.unprepared:
            return
        self._cached_bytes = {k: v for k, v in self._cached_bytes.items() if not k.has_begun}
        for req_state, call in list(self.unprepared.items())[: 2 * MAX_CALLS]:
            if call is None:
                if sum(self._cached_bytes.values()) <= limits.image_cache_bytes // 2:
                    self.unprepared[req_state] = self._callers.submit(self._call, req_state)
            elif call.done():
                del self.unprepared[req_state]
                try:
                    self._cached_bytes[req_state] = call.result().cached_bytes
                except StepringError as error:
                    if error.code == grpc.StatusCode.INVALID_ARGUMENT:
                        yield req_state, error

    def close(self) -> None:
        """After the client, whose closing ends the calls."""
        self._callers.shutdown(cancel_futures=True)

    def _call(self, req_state: RequestState) -> pb.PrepareImagesResponse:
        files = [image.file for image in req_state.images]
        return self._client.prepare_images((), files, self._dp_group)
