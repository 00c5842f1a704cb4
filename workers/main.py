"""A worker's entry point. It takes the flags that MindIE gives its workers."""

import argparse
import faulthandler
import os
import signal
import socket
from collections.abc import Sequence
from typing import NoReturn

from stepring.v1.worker_pb2 import Spec
from workers.placement import Placement
from workers.platform.process import prepare
from workers.store import Store


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m workers", description=__doc__)
    for flag in ("local_rank", "local_world_size", "npu_num_per_dp", "npu_device_id", "parent_pid"):
        parser.add_argument(f"--{flag}", type=int, required=True)
    parser.add_argument("--global_rank", type=int)
    parser.add_argument("--global_world_size", type=int)
    parser.add_argument("--layerwise_disaggregated", choices=["true", "false"])
    parser.add_argument(
        "--layerwise_disaggregated_role_type", choices=["master", "slave"], default="master"
    )
    parser.add_argument("--shm_name_prefix", required=True, help="only a label for the memfds")
    parser.add_argument("--spec_fd", type=int, required=True, help="a file that holds the Spec")
    parser.add_argument("--stack_fd", type=int, required=True, help="gets the stacks on SIGUSR1")
    parser.add_argument("--store_fd", type=int, required=True, help="see workers/store.py")
    parser.add_argument(
        "--lane",
        nargs=4,
        action="append",
        required=True,
        metavar=("NAME", "CALL_FDS", "READER", "REPLY_FDS"),
        help="a lane's two inherited rings, and this worker's place among the first one's readers",
    )
    return parser.parse_args(arguments)


def main(arguments: Sequence[str]) -> NoReturn:
    flags = parse_flags(arguments)
    prepare(flags.parent_pid)
    # This handler is C, so it prints the stacks even when no Python code can run.
    faulthandler.register(signal.SIGUSR1, flags.stack_fd)

    # Not sooner: torch reads variables that `prepare` sets.
    from workers.rpc.handlers import Handlers
    from workers.rpc.serve import Lane, serve

    spec = Spec.FromString(os.pread(flags.spec_fd, os.fstat(flags.spec_fd).st_size, 0))
    mesh_size = spec.dp * flags.npu_num_per_dp
    placement = Placement(
        rank=(flags.local_rank if flags.global_rank is None else flags.global_rank) % mesh_size,
        world_size=mesh_size,
        local_rank=flags.local_rank,
        local_world_size=flags.local_world_size,
        device_id=flags.npu_device_id,
        store=Store(socket.socket(fileno=flags.store_fd)),
    )
    kind = Handlers
    if flags.layerwise_disaggregated == "true":
        # These bring the torch backend, which another worker may not need.
        from workers.layerwise.cloud import CloudHandlers
        from workers.layerwise.edge import EdgeHandlers

        kind = (
            EdgeHandlers if flags.layerwise_disaggregated_role_type == "master" else CloudHandlers
        )
    lanes = {name: Lane(*rings) for name, *rings in flags.lane}
    serve(kind(spec, placement), lanes, spec.heartbeat_seconds)
    # Tearing down a device runtime can hang, and the kernel frees everything anyway.
    os._exit(0)
