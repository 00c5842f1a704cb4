"""An edge's mesh: it carries passes from the workers to the cloud, and the answers back.

A scheduler's request and each answer of the cloud are both calls on the step lane. The workers
reply to each at once, with the passes that it has started and the requests that it has finished.
"""

import asyncio
from contextlib import ExitStack
from typing import Any

from executor.dispatch.lane import CallError, Lane, Outcomes
from executor.dispatch.mesh import Mesh
from executor.transport.link import Link
from stepring.v1 import executor_pb2 as pb
from stepring.v1.layerwise_pb2 import CloudMessage, EdgeMessage
from stepring.v1.worker_pb2 import Call, Reply, Resume

Uplink = Link[EdgeMessage, CloudMessage]


class EdgeMesh(Mesh):
    _requests: "_Requests"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.uplinks: dict[int, Uplink] = {}  # by the group's place in the mesh
        self.pairing = ExitStack()  # closing it hangs up
        self.cloud_lost: CallError | None = None  # since it was last paired

    def become_healthy(self) -> None:
        super().become_healthy()
        if self.cloud_lost:  # during the warm-up, when it was no fault yet
            asyncio.get_running_loop().call_soon(self.lose, [], self.cloud_lost)

    def resume(self, group: int, hidden: bytes) -> None:
        self._call(Call(resume=Resume(group=group, hidden=hidden)))

    def wait_longer(self) -> None:
        self._requests.reset_clock()

    def end_epochs(self, error: CallError) -> bool:
        if was_healthy := super().end_epochs(error):
            self.pairing.close()  # so that no answer of this epoch can reach the next
            self._requests.fail_all(error)
        return was_healthy

    def post(self, run: bytes) -> None:
        """The outlet of the requests' lane."""
        self._call(Call(submit=run))

    def _request_lane(self) -> Lane:
        """A request's deadline runs on a lane of its own, and so covers its trips to the cloud."""
        self._requests = self.lanes["requests"] = _Requests(self)
        return self._requests

    def _call(self, call: Call) -> None:
        if self.is_healthy:
            self.steps.send(call, self.step_timeout, self._pass_on)

    def _pass_on(self, result: Outcomes | CallError) -> None:
        if isinstance(result, CallError):
            self._requests.fail_all(result)
            return
        for group, rank in enumerate(self.leaders):
            if isinstance(reply := result[rank], Reply):
                for forward in reply.progress.passes:
                    self.uplinks[group].send(EdgeMessage(forward=forward))
                for finished in reply.progress.finished:
                    self._requests.deliver(rank, finished)


class _Requests(Lane):
    def __init__(self, mesh: EdgeMesh) -> None:
        super().__init__(mesh.leaders, [mesh], mesh.absent)
        self._steps = mesh.steps

    def missed(self, seconds: float, *ranks: int) -> CallError:
        if late := self._steps.awaited:
            return super().missed(seconds, *late)
        return CallError(pb.CODE_DEADLINE_EXCEEDED, f"the cloud did not answer in {seconds:g} s")
