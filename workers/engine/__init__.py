"""Runs steps on a backend, and keeps the sequences, swap space and adapters between them."""
