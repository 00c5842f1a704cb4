"""The worker's end of the rings: reads the daemon's calls, handles them and replies."""
