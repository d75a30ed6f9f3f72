"""The stages of `adapt`: read a model, change its channels, classes and layers, and write it."""
