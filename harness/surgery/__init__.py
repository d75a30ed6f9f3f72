"""Other input channels, other classes and partial loading, for modules and darknet files."""
