"""Build and run darknet: in a container, natively, as the user's own binary, or through OpenCV."""
