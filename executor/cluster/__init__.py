"""Several nodes as one instance: who may join the master, and a slave's way back to it."""
