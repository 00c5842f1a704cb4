import fcntl
import os
import socket
import threading

from executor.logs import BACKLOG_LINES
from tests.daemon import COMMAND, START_TIMEOUT, environment, free_address, popen, wait_for


def test_an_unread_log_costs_lines_which_are_counted_and_neither_requests_nor_the_exit():
    address, (unread, stderr) = free_address(), os.pipe()
    fcntl.fcntl(stderr, fcntl.F_SETPIPE_SZ, 4096)
    host, port = address.split(":")

    def make_it_warn(times):
        for _ in range(times):
            with socket.create_connection((host, int(port)), 60) as connection:
                connection.sendall(b"no HTTP\r\n\r\n")
                assert connection.recv(12) == b"HTTP/1.1 400"

    def read_until(text):
        next(line for line in log if text in line)

    command = [*COMMAND, "gateway", "--listen", address, "--target", free_address()]
    process = popen(command, env=environment(), stderr=stderr)
    os.close(stderr)
    with os.fdopen(unread) as log:
        try:
            read_until(f'"event": "listening on {address}"')
            make_it_warn(BACKLOG_LINES + 400)
            reader = threading.Thread(target=read_until, args=['"lines_dropped_before": '])
            reader.start()
            wait_for(lambda: make_it_warn(1) or not reader.is_alive(), START_TIMEOUT)
            make_it_warn(400)
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()
            process.wait(15)
