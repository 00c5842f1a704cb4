"""Memory that belongs to a descriptor, and so outlives the process that made or mapped it."""
