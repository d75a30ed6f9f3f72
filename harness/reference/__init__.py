"""A network as an nn.Module, and its boxes as darknet would decode them."""
