"""Prometheus metrics: what a scrape reads, and the listener."""
