"""How the fork server and its workers set up their processes."""

import faulthandler
import os
import signal
from contextlib import suppress
from pathlib import Path

from stepring._shared.die_with_parent import die_with

# About 0.2 ms. With OpenMP's own 6 ms, two threads that come to share a core spin out each other's
# turns, and a pass takes ten times as long. The daemon also needs a core between steps.
SHORT_SPIN = {"GOMP_SPINCOUNT": "10000"}


def prepare(parent_pid: int) -> None:
    die_with(parent_pid)
    # Ignored and blocked signals survive an exec.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    faulthandler.enable()
    # Otherwise a torch_npu that cannot load would break `import torch` for every device.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    if not os.environ.keys() & {"OMP_WAIT_POLICY", *SHORT_SPIN}:
        os.environ.update(SHORT_SPIN)


def calm_gloo_threads() -> None:
    """Keeps gloo's socket threads from taking the core of the thread that woke them.

    That one may hold a connection's lock, on which they would spin for their whole time slice.
    """
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if (thread / "comm").read_text().strip() == "gloo_tcp_loop":
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
