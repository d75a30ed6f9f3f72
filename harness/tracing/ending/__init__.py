"""Stage 4, for an export: decide where the graph is cut, and which [yolo] sections follow."""
