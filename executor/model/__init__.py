"""What the daemon knows of a model's files."""
