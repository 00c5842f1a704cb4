"""From a scheduler's request to a call on every rank of a mesh, and back to one answer."""
