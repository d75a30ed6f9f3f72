"""Compare an engine with PyTorch, and explain any difference."""
