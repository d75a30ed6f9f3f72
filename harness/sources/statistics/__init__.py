"""Evidence from the running statistics of the batch norms."""
