"""The engine of a rank under pipeline parallelism, where several passes are under way at once."""
