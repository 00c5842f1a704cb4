"""Keeps the daemon's state in step with that of its meshes."""

from executor.dispatch.meshes import Meshes
from executor.lifecycle import Lifecycle
from stepring.v1.executor_pb2 import STATE_READY, STATE_RECOVERING


def announce(meshes: Meshes, lifecycle: Lifecycle, model: str) -> None:
    if broken := [mesh for mesh in meshes if not mesh.is_healthy]:
        detail = "; ".join(dict.fromkeys(mesh.detail for mesh in broken))
        groups = (group for mesh in broken for group in mesh.dp_groups)
        lifecycle.move(STATE_RECOVERING, detail, groups)
    else:
        lifecycle.move(STATE_READY, f"serving {model}")
