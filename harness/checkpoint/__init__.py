"""Load a checkpoint safely, map its tensors to layers, and audit the mapping."""
