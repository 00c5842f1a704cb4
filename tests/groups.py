"""How `make test` shares the tests out among its processes."""

import pytest

# They start first, so that no process is left alone with one at the end.
LONGEST = (
    "meshes",
    "conformance-smollm2",
    "tests/executor/recovery/",
    "tests/executor/transfer/",
    "tests/executor/layerwise/",
    "tests/executor/cluster/",
    "tests/stepring/gateway/",
    "tests/workers/engine/",
    "tests/compatibility/",
    "tests/executor/",
    "tests/workers/",
)


def assign(items):
    """For `--dist loadgroup`, which runs each group in one process."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group(item)))
    items.sort(key=_place)


def _group(item):
    """A file, or the tests of several that share a process which is slow to start."""
    file = item.nodeid.partition("::")[0]
    if file.startswith("tests/conformance/"):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return f"conformance-{parameters.get('served')}"
    return "meshes" if hasattr(item.module, "run_mesh") else file


def _place(item):
    group = _group(item)
    return next((at for at, each in enumerate(LONGEST) if group.startswith(each)), len(LONGEST))
