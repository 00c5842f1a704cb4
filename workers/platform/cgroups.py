"""Finds and reads the files of a process's cgroups, v1 or v2."""

import os
from collections.abc import Iterator
from pathlib import Path

SELF = Path("/proc/self")


def folders(process: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and of its visible ancestors."""
    memberships: dict[str, Path] = {}  # by controller; v2 has the empty name
    for line in _text(process / "cgroup").splitlines():
        _, names, path = line.split(":", 2)
        memberships |= dict.fromkeys(names.split(","), Path(path))
    for line in _text(process / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            member = memberships.get("" if kind == "cgroup2" else controller)
            # A container mounts only its own part of the tree.
            if member and member.is_relative_to(root):
                inner = member.relative_to(root)
                yield from (mount / level for level in (inner, *inner.parents))


def read_words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    """Empty for a file that this kernel, or this level of the tree, does not offer."""
    try:
        return os.fsdecode(path.read_bytes())
    except (FileNotFoundError, PermissionError):
        return ""
