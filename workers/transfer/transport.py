"""How a chunk's bytes get from one rank to another. Requests and checksums always go over gRPC."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from stepring.v1.worker_pb2 import Findings, TransferSpec
from workers.transfer import protocols

# Chunks that a reader may have asked for and not yet taken.
WINDOW = 3

Convert = Callable[[memoryview], memoryview]


class Transport(ABC):
    """Each method serves one stream, on that stream's thread."""

    @abstractmethod
    def sending(self) -> AbstractContextManager[Convert]:
        """From a chunk to the message for it. The last WINDOW chunks must stay readable."""

    @abstractmethod
    def receiving(self) -> AbstractContextManager[Convert]:
        """From a message to its chunk, which stays as it is until the next call."""


class Inline(Transport):
    """The message is the chunk."""

    def sending(self) -> AbstractContextManager[Convert]:
        return nullcontext(lambda chunk: chunk)

    receiving = sending


def make_transport(spec: TransferSpec, host: str) -> Transport:
    if spec.transport != "mooncake":
        return Inline()
    from workers.transfer.mooncake import Mooncake

    return Mooncake(spec, host)


def check(findings: Findings) -> None:
    if findings.spec.transfer.transport == "mooncake":
        try:
            import workers.transfer.mooncake  # noqa: F401
        except ImportError as error:
            findings.problems.append(
                f"--kv-transport mooncake cannot import Mooncake: {error}. Install "
                "stepring[mooncake] or Mooncake's wheel for your device, and the system's "
                "libibverbs1 and librdmacm1"
            )
        else:
            protocols.choose(findings, protocols.loaded_libraries())
