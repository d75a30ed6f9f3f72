"""Other input channels, other classes and partial loading, for modules and darknet files.

`modules` and `loading` hold the public functions for an nn.Module, and `network` does the same for
a cfg and its arrays. `rules` says what happens to the numbers in both.
"""
