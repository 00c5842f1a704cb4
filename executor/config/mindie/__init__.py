"""Reads MindIE's config.json, its flat string map and its rank table as stepring's settings."""
