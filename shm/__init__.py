"""A shared-memory message ring with one writer and many readers. Private to stepring."""

from shm.aio import AsyncReader, AsyncWriter
from shm.blocking import Reader, Writer
from shm.errors import BadRing, MessageTooLarge, PeerGone, RingError
from shm.ring import Ring

__all__ = [
    "AsyncReader",
    "AsyncWriter",
    "BadRing",
    "MessageTooLarge",
    "PeerGone",
    "Reader",
    "Ring",
    "RingError",
    "Writer",
]
