"""The bookkeeping of a step stream, which is the same for both clients."""

import grpc

from stepring.channel import MAX_MESSAGE_BYTES
from stepring.errors import StepringError
from stepring.v1 import executor_pb2 as pb

MAX_UNANSWERED = 256

Message = pb.Open | pb.Step | pb.Cleanup | pb.Export | pb.Reclaim
_FIELDS = {
    pb.Open: "open",
    pb.Step: "step",
    pb.Cleanup: "cleanup",
    pb.Export: "export",
    pb.Reclaim: "reclaim",
}


class StreamState:
    def __init__(self, address: str) -> None:
        self.epoch = pb.Epoch()
        """From the latest response. When it changes, all sequences are lost: see Reclaim."""
        self._address = address
        self._sent = 0
        self._received = 0

    @property
    def in_flight(self) -> int:
        return self._sent - self._received

    def _request(self, message: Message, epoch: pb.Epoch | None = None) -> pb.RunRequest:
        request = pb.RunRequest()
        request.id = self._sent + 1
        request.epoch.CopyFrom(epoch or self.epoch)
        getattr(request, _FIELDS[type(message)]).CopyFrom(message)
        if self.in_flight >= MAX_UNANSWERED:
            problem = f"{self.in_flight} requests are unanswered; receive some before sending more"
        elif (size := request.ByteSize()) > MAX_MESSAGE_BYTES:
            problem = f"the request has {size} bytes, and the limit is {MAX_MESSAGE_BYTES}"
        else:
            self._sent += 1
            return request
        raise StepringError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)

    def _accept(self, response: object) -> pb.RunResponse:
        if not isinstance(response, pb.RunResponse):
            raise StepringError(
                grpc.StatusCode.UNAVAILABLE, f"{self._address}: the stream has ended"
            )
        self._received += 1
        self.epoch.CopyFrom(response.epoch)
        return response

    def _result(self, response: pb.RunResponse) -> pb.StepResult:
        if response.HasField("error"):
            raise StepringError.from_proto(response.error)
        return response.result

    def _require_idle(self) -> None:
        if self.in_flight:
            message = "run() would get another request's response; receive() those first"
            raise StepringError(grpc.StatusCode.FAILED_PRECONDITION, message)
