"""Tells a failure that may pass, such as a disk's, from one that a person has to fix."""

import errno
import re
import socket
import ssl

# The file is missing, forbidden or no file, or the address is not this machine's.
_LASTING = {
    errno.ENOENT,
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.EINVAL,
    errno.EADDRNOTAVAIL,
    errno.EAFNOSUPPORT,
}
# Of the HTTP clients that the hub has used, which derive from nothing in the standard library.
_NETWORK = {"TransportError", "LocalEntryNotFoundError"}


def is_transient(error: BaseException | None) -> bool:
    """Looks at its causes too, since libraries wrap what they catch."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if _is_transient(error):
            return True
        error = error.__cause__ or error.__context__
    return False


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, MemoryError | ConnectionError | TimeoutError):
        return True
    # These two number their errors in their own ways.
    if isinstance(error, socket.gaierror):
        return error.errno == socket.EAI_AGAIN
    if isinstance(error, ssl.SSLError):
        return False
    if _NETWORK & {kind.__name__ for kind in type(error).__mro__}:
        return True
    if status := getattr(getattr(error, "response", None), "status_code", 0):
        return status in (408, 429) or status >= 500
    number = error.errno if isinstance(error, OSError) else None
    if from_rust := re.search(r"\(os error (\d+)\)", str(error)):
        number = int(from_rust[1])
    return number is not None and number not in _LASTING
