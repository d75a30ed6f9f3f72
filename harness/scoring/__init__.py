"""Measure how well boxes match their labels, and whether one score is clearly above another."""
