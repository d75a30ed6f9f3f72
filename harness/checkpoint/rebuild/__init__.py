"""A pickled model as a working module: the user's own classes, filled with the file's data."""
