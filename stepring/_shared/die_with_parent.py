"""Has the kernel kill a process when the thread that started it ends.

As a program it takes PARENT_PID COMMAND..., and becomes that command.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1


def die_with(parent_pid: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_PDEATHSIG, signal.SIGKILL) != 0:
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    # The parent may have died before the call above.
    if os.getppid() != parent_pid:
        sys.exit(f"process {parent_pid} is not this one's parent")


if __name__ == "__main__":
    parent, *command = sys.argv[1:]
    die_with(int(parent))
    os.execv(command[0], command)
