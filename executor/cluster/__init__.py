"""Several nodes as one instance: a master, and slaves that relay its calls to their workers."""
