"""The public functions. Each reads its arguments, calls the layers below, and returns a result."""
