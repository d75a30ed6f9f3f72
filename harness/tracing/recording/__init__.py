"""Stage 1: run the user's module once, and record every operation of its forward pass."""
