"""Boxes from a .weights file, an ONNX file or a checkpoint, on any number of images."""
