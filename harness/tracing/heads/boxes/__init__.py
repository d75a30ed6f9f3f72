"""Read the boxes that a model decodes itself, by planting known numbers in its raw heads."""
