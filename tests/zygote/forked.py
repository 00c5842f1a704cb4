"""A fork that stands in for the exec of `python -P -m MODULE ...`."""

import fcntl
import importlib
import inspect
import io
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path

from setproctitle import setproctitle

MAX_ORDER_BYTES = 1 << 18

_EXECUTE_CHILD = inspect.signature(subprocess.Popen._execute_child)
_PIPE_ENDS = "p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"


class Forked(subprocess.Popen):
    """Popen with its one step of making the child replaced, so pipes and waits are as ever."""

    def fork(self, arguments, env, cwd, fds):
        """`fds` maps each of the child's descriptors to ours. Returns its pid."""
        raise NotImplementedError

    def _execute_child(self, *arguments):
        given = _EXECUTE_CHILD.bind(self, *arguments).arguments
        streams = given["p2cread"], given["c2pwrite"], given["errwrite"]
        fds = {number: number if fd == -1 else fd for number, fd in enumerate(streams)}
        self.new_session = given["start_new_session"]
        self.pid = self.fork(
            list(map(str, given["args"])),
            {name: str(value) for name, value in (given["env"] or os.environ).items()},
            str(given["cwd"] or Path.cwd()),
            fds | {fd: fd for fd in given["pass_fds"]},
        )
        self._child_created = True
        self._close_pipe_fds(*(given[name] for name in _PIPE_ENDS))


def become(arguments, env, cwd, fds, nohup=False):
    """Never returns, so the parent's objects never close a descriptor that has a new owner."""
    code = 1
    try:
        _keep_only(fds)
        _reopen_streams()
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env)
        tempfile.tempdir = None
        signal.set_wakeup_fd(-1)
        # Even if the tests ignore them, as under nohup or in a shell's background.
        signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        setproctitle(" ".join(arguments))
        module, *rest = arguments[arguments.index("-m") + 1 :]
        sys.orig_argv, sys.argv = arguments, [module, *rest]
        if "sitecustomize" in sys.modules:  # the doubles go by sys.orig_argv
            importlib.reload(sys.modules["sitecustomize"])
        code = _run(module)
        threading._shutdown()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _run(module):
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
            return 1
        return ending.code or 0
    return 0


def _reopen_streams():
    """A stream remembers what kind of file it had. Unbuffered, so the exit need not flush."""
    for fd, name in enumerate(["stdin", "stdout", "stderr"]):
        old = getattr(sys, name)
        file = io.FileIO(fd, "w", False) if fd else io.BufferedReader(io.FileIO(fd, "r", False))
        new = io.TextIOWrapper(file, old.encoding, old.errors, "\n", write_through=True)
        setattr(sys, name, new)


def _keep_only(fds):
    floor = max(*fds, *fds.values()) + 1
    parked = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, floor) for number, fd in fds.items()}
    for number, fd in parked.items():
        os.dup2(fd, number)
    for fd in {int(link.name) for link in Path("/proc/self/fd").iterdir()} - fds.keys():
        os.closerange(fd, fd + 1)  # one was the listing's own
