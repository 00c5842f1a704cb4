"""What the backend does as one stage of a pipeline."""
