"""The Profiler service."""

import grpc

from executor.profiling import PREFIX, Refused
from executor.server.service import Service
from executor.server.status_codes import Context, abort
from stepring.v1 import profile_pb2 as pb
from stepring.v1.profile_pb2_grpc import ProfilerServicer


class ProfilerService(Service, ProfilerServicer):
    async def StartProfile(
        self, request: pb.StartProfileRequest, context: Context
    ) -> pb.StartProfileResponse:
        if request.prefix and not PREFIX.fullmatch(request.prefix):
            message = (
                "prefix: it starts a file's name, so use up to 100 ASCII letters, digits, '_', '-' "
                f"and '.', with no '-' or '.' first; {request.prefix[:120]!r} will not do"
            )
            await abort(context, grpc.StatusCode.INVALID_ARGUMENT, message)
        instance = await self._instance(context, grpc.StatusCode.FAILED_PRECONDITION)
        try:
            await instance.profiling.start(request.prefix, request.max_steps)
        except Refused as error:
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, error)
        return pb.StartProfileResponse()

    async def StopProfile(
        self, request: pb.StopProfileRequest, context: Context
    ) -> pb.StopProfileResponse:
        instance = await self._instance(context, grpc.StatusCode.FAILED_PRECONDITION)
        try:
            return await instance.profiling.stop()
        except Refused as error:
            await abort(context, grpc.StatusCode.FAILED_PRECONDITION, error)
