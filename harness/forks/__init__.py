"""What each fork makes of a cfg, a names file and weights. NumPy only."""
