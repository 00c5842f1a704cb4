"""A rank's part in an update of the weights."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from stepring.v1.worker_pb2 import NewWeights, Reply
from workers.rpc.rank import Rank


class WeightsUpdate:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._reader = ThreadPoolExecutor(1, "weights")

    def check(self, new: NewWeights) -> Future[Reply]:
        def check() -> Reply:
            self._rank.backend.check_weights(Path(new.folders[self._rank.placement.rank]))
            return Reply()

        return self._reader.submit(check)

    def load(self, new: NewWeights) -> None:
        rank = self._rank
        rank.unsettled_weights = new
        rank.backend.update_weights(Path(new.folders[rank.placement.rank]), new.version)

    def settle(self, keeps_new: bool) -> None:
        rank = self._rank
        if new := rank.unsettled_weights:
            if keeps_new:
                rank.spec.model_dir = new.folders[rank.placement.rank]
                rank.spec.weights_version = new.version
            rank.backend.settle_weights(rank.spec.weights_version)
            rank.unsettled_weights = None
