"""How well boxes fit their labels, and whether one score is clearly above another."""
