"""The fork server's entry point. It pays for a node's imports once, and workers inherit them."""

import gc
import socket
import sys

from workers.platform.process import prepare


def main(parent_pid: str, socket_fd: str, resolver_fd: str = "") -> None:
    prepare(int(parent_pid))  # sets variables that torch reads as it is imported
    gc.disable()  # importing torch makes little garbage, and would scan its heap many times
    import numpy  # torch and transformers both need it

    from workers.resolver import early

    daemon = socket.socket(fileno=int(socket_fd))
    stop = early.start(socket.socket(fileno=int(resolver_fd)), daemon) if resolver_fd else None
    import numpy.ma  # numpy would import these in each worker, at their first use
    import numpy.random  # noqa: F401

    import workers.rpc.serve  # noqa: F401
    from workers.forking import ForkServerHandlers

    gc.freeze()
    gc.enable()
    ForkServerHandlers().serve(daemon, stop)


if __name__ == "__main__":
    main(*sys.argv[1:])
