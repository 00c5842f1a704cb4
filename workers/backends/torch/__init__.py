"""The built-in backend, which needs only torch."""

from workers.backends.torch.backend import TorchBackend

__all__ = ["TorchBackend"]
