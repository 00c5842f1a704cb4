"""Apart from reference.py, so that the process that prints the summary need not import torch."""

# How far below the reference's best each token lay that was accepted without being the best.
near_ties: list[float] = []
