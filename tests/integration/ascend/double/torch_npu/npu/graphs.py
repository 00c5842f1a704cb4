"""Graphs whose attention calls, as the real ones do, wait for an update before each replay."""


def graph_pool_handle():
    return object()


class NPUGraph:
    def __init__(self):
        from tests.graphs import Recording

        self.graph_dispatch_mode = Recording()
        self.auto_dispatch_capture = self._updated = False

    def update(self, cpu_update_input):
        assert self.auto_dispatch_capture
        [changes] = cpu_update_input
        for _, _, kwargs, _ in self.graph_dispatch_mode.calls:
            kwargs |= {key: value for key, value in changes.items() if key in kwargs}
        self._updated = True

    def replay(self):
        assert self._updated or not self.auto_dispatch_capture, "this replay would never end"
        self._updated = False
        self.graph_dispatch_mode.replay()

    def reset(self):
        del self.graph_dispatch_mode


class graph:
    def __init__(
        self,
        npu_graph,
        pool=None,
        stream=None,
        auto_dispatch_capture=False,
        capture_error_mode="global",
    ):
        self.npu_graph = npu_graph
        npu_graph.auto_dispatch_capture = auto_dispatch_capture

    def __enter__(self):
        self.npu_graph.graph_dispatch_mode.__enter__()

    def __exit__(self, exc_type, exc_value, traceback):
        # After an error, the real `capture_end` may raise before the mode is left.
        if not exc_type:
            self.npu_graph.graph_dispatch_mode.__exit__(None, None, None)
