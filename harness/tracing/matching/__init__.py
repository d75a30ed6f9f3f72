"""The last stage: pair the graph with a cfg's layers, and list where the two differ."""
