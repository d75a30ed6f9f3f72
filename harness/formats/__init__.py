"""Darknet's files: cfg, names and weights. NumPy only."""
