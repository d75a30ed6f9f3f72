"""PyTorch's side of a conversion: a module, a checkpoint with a cfg, or weights alone."""
