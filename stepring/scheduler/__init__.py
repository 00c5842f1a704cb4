"""The reference scheduler. `blocks` and `planner` do no I/O; a `driver` runs them on a stream."""
