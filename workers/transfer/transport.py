"""How a chunk's bytes get from one rank to another. Requests and checksums always go over gRPC."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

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
