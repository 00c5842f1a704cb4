"""The daemons of a layerwise pair: an edge with a model's ends, and a cloud with its middle."""
