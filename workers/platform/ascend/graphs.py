"""Where torch_npu's graphs differ from CUDA's: attention takes its lengths from the host."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def capturing(graph: Any, **options: Any) -> Iterator[None]:
    """Has torch_npu note each attention call, so that `set_lengths` can change it."""
    npu = importlib.import_module("torch_npu").npu
    modes = importlib.import_module("torch.utils._python_dispatch")
    try:
        with npu.graph(graph, auto_dispatch_capture=True, **options):
            yield
    finally:
        # A capture that fails leaves this mode on, and attention would then wait for an update.
        if modes._get_current_dispatch_mode() is graph.graph_dispatch_mode:
            graph.graph_dispatch_mode.__exit__(None, None, None)


def set_lengths(graph: Any, lengths: list[int]) -> None:
    """Comes before every replay, whose attention calls wait for it."""
    graph.update(cpu_update_input=[{"actual_seq_lengths_kv": lengths}])
