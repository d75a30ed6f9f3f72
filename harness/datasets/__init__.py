"""Labelled images as people store them: YOLO text, darknet's .data, ultralytics' YAML and COCO."""
