"""The workers of a layerwise pair. Their daemons carry the passes between them."""
