"""Asks transformers what a model's files mean. Only children of the fork server import it."""
