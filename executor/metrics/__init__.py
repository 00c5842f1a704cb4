"""Prometheus metrics: what the step path counts, what a scrape reads, and the listener."""
