"""Stage 5, for an export: write the graph as a cfg that the forks compute exactly."""
