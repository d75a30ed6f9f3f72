"""A network as an nn.Module that computes what darknet does."""
