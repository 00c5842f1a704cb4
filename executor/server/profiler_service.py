"""The Profiler service."""

import grpc

from executor.node.base import Node
from executor.profiling import PREFIX, Refused
from executor.server.status_codes import Context, abort, loaded
from stepring.v1 import profile_pb2 as pb
from stepring.v1.profile_pb2_grpc import ProfilerServicer

PROFILER = "stepring.v1.Profiler"


class ProfilerService(ProfilerServicer):
    def __init__(self, node: Node) -> None:
        self._node = node

    async def StartProfile(
        self, request: pb.StartProfileRequest, context: Context
    ) -> pb.StartProfileResponse:
        if request.prefix and not PREFIX.fullmatch(request.prefix):
            message = (
                "prefix: it starts a file's name, so use up to 100 ASCII letters, digits, '_', '-' "
                f"and '.', with no '-' or '.' first; {request.prefix[:120]!r} will not do"
            )
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, message)
        master, *_ = await loaded(self._node, context, grpc.StatusCode.FAILED_PRECONDITION)
        try:
            await master.profiling.start(request.prefix, request.max_steps)
        except Refused as error:
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, error)
        return pb.StartProfileResponse()

    async def StopProfile(
        self, request: pb.StopProfileRequest, context: Context
    ) -> pb.StopProfileResponse:
        master, *_ = await loaded(self._node, context, grpc.StatusCode.FAILED_PRECONDITION)
        try:
            return await master.profiling.stop()
        except Refused as error:
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, error)
