"""What the kernel allows this process, and so a daemon that is started in the same way."""

import os
import resource
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from executor.doctor.finding import Finding
from shm import Ring

DEV_SHM = Path("/dev/shm")
GIB = 2**30
# With room for the descriptors of kept memory, and for clients.
FILES, FILES_PER_WORKER = 896, 128
THREADS_PER_WORKER = 256


def examine(device: str, workers: int) -> Iterator[Finding]:
    # The daemon raises its own soft limit on files.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    threads = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    spaces = resource.getrlimit(resource.RLIMIT_AS)[0]
    file_size = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    facts = f"open files {_shown(files)}, threads {_shown(threads)}, locked bytes {_shown(locked)}"
    yield Finding("limits", "ok", facts, is_shareable=True)

    def short(name: str, has: int, least: int | None, why: str) -> Iterator[Finding]:
        if has != resource.RLIM_INFINITY and (least is None or has < least):
            text = (
                f"{name.lower()} is {has}, {why}. Raise it to {least or 'unlimited'}, with "
                f"ulimit, a unit's Limit{name}=, or a container's --ulimit {name.lower()}"
            )
            yield Finding("limits", "warning", text, is_shareable=True)

    few = f"which is few for {workers} worker{'s' * (workers > 1)}"
    yield from short("NOFILE", files, FILES + FILES_PER_WORKER * workers, few)
    yield from short("NPROC", threads, THREADS_PER_WORKER * (workers + 1), few)
    yield from short("AS", spaces, None, "but workers map far more memory than they use")
    yield from short("FSIZE", file_size, None, "which also bounds the memory of weights and KV")
    if device in ("cuda", "npu"):
        yield from short("MEMLOCK", locked, None, "so RDMA may fail to register memory")


def shared_memory(device: str, ranks: int) -> Iterator[Finding]:
    try:
        Ring.create("doctor", 4096).close()
    except OSError as error:
        text = f"{error.strerror}. Allow memfd_create and eventfd in the seccomp profile"
        yield Finding("shared memory", "problem", text, is_shareable=True)
    else:
        yield Finding("shared memory", "ok", "rings can be made", is_shareable=True)
    free = shutil.disk_usage(DEV_SHM).free if os.access(DEV_SHM, os.W_OK) else 0
    text = f"{DEV_SHM} has {free / GIB:.2f} GiB free"
    if free < GIB and ranks > 1 and device in ("cuda", "npu"):
        text += (
            ", and collectives between devices may need 1 GiB. Give a container --shm-size=1g, or "
            "a pod an emptyDir with `medium: Memory` there"
        )
        yield Finding("shared memory", "warning", text, is_shareable=True)
    else:
        yield Finding("shared memory", "ok", text, is_shareable=True)


def folders() -> Iterator[Finding]:
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 (Path's raises for a user with no entry)
    if not os.access(home, os.W_OK):
        text = f"{home} cannot be written, and downloads, kernels and logs go there. Set HOME"
        yield Finding("folders", "warning", text)
    try:
        tempfile.TemporaryDirectory().cleanup()
    except OSError as error:
        yield Finding("folders", "problem", f"{error.strerror}. Set TMPDIR to a writable folder")


def _shown(limit: int) -> str:
    return "unlimited" if limit == resource.RLIM_INFINITY else str(limit)
