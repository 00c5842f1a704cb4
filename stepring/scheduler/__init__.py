"""The reference scheduler. A `planner` does no I/O; a `driver` runs it on a step stream."""
