"""What a ring raises, besides the built-in TimeoutError."""


class RingError(Exception):
    """A ring cannot do what was asked."""


class BadRing(RingError):
    """The descriptors are not a ring of this release, or its memory is damaged."""


class MessageTooLarge(RingError):
    """The message is over the limit of 256 MiB. Nothing was sent."""


class PeerGone(RingError):
    """The peer that this end waits for has closed or died."""

    def __init__(self, message: str, reader: int | None = None) -> None:
        super().__init__(message)
        self.reader = reader
        """The index to give to `Ring.evict`, or None if the peer is the writer."""
