"""Stage 2: turn the recorded operations into a graph of nodes that are nearly darknet's layers."""
