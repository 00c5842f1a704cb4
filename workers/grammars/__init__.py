"""Grammars on llguidance: their translation, their trial in a child, and a worker's own cache."""
