"""What the fork server and its workers each do first."""

import faulthandler
import os
import signal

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
