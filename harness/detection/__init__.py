"""Boxes: how heads give them, how darknet suppresses them, and how two sets are paired."""
