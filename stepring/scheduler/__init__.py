"""The reference scheduler. `blocks` and `planner` do no I/O; `driver` runs them on a stream."""
