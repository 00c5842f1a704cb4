"""A worker's entry point. The daemon starts it, with the flags that MindIE gives its workers."""

import argparse
import ctypes
import faulthandler
import os
import signal
import sys

from workers.backends.base import Placement

PR_SET_PDEATHSIG = 1


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m workers", description=__doc__)
    for flag in ("local_rank", "local_world_size", "npu_num_per_dp", "npu_device_id", "parent_pid"):
        parser.add_argument(f"--{flag}", type=int, required=True)
    parser.add_argument("--global_rank", type=int)
    parser.add_argument("--global_world_size", type=int)
    parser.add_argument("--shm_name_prefix", required=True, help="only a label for the memfds")
    parser.add_argument(
        "--lane",
        nargs=4,
        action="append",
        required=True,
        metavar=("NAME", "CALL_FDS", "READER", "REPLY_FDS"),
        help="a lane's two inherited rings, and this worker's place among the first one's readers",
    )
    return parser.parse_args()


def die_with(parent_pid: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_PDEATHSIG, signal.SIGKILL) != 0:
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    # The parent may have died before the call above.
    if os.getppid() != parent_pid:
        sys.exit(f"process {parent_pid} is not this worker's parent")


def reset_signals() -> None:
    # Ignored and blocked signals survive an exec.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    faulthandler.enable()
    # This handler is C, so it prints the stacks even when no Python code can run.
    faulthandler.register(signal.SIGUSR1)


def main() -> None:
    flags = parse_flags()
    die_with(flags.parent_pid)
    reset_signals()
    # Otherwise a torch_npu that cannot load would break `import torch` for every device.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"

    from workers.serve import Lane, serve

    placement = Placement(
        rank=flags.local_rank if flags.global_rank is None else flags.global_rank,
        world_size=flags.global_world_size or flags.local_world_size,
        local_rank=flags.local_rank,
        local_world_size=flags.local_world_size,
        device_id=flags.npu_device_id,
    )
    serve(placement, {name: Lane(*rings) for name, *rings in flags.lane})
    # Tearing down a device runtime can hang, and the kernel frees everything anyway.
    os._exit(0)


if __name__ == "__main__":
    main()
