"""The torch backend, whose host code fails on one sequence."""

from workers.backends.torch import TorchBackend

DOOMED = 99


class FailingBackend(TorchBackend):
    def forward(self, rows, feedback=None):
        if any(row.sequence.id == DOOMED for row in rows):
            raise MemoryError("no room for this prompt")
        super().forward(rows, feedback)
