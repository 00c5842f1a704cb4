"""The Cluster service, by which a slave joins its master."""

from executor.server.service import Service
from executor.server.status_codes import Context, until_it_ends
from stepring.v1 import cluster_pb2_grpc


class ClusterService(Service, cluster_pb2_grpc.ClusterServicer):
    async def Join(self, request_iterator: object, context: Context) -> None:  # type: ignore[override]
        master = await self._master(context)
        await until_it_ends(master.membership.serve(context), context)
