"""Bringing a mesh up: at the start, after a fault, or on an operator's command."""
