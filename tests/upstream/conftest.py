"""These tests need what `tox -e upstream` installs. Without it, pytest finds none and says so."""

import os
from importlib.util import find_spec

if not all(map(find_spec, ("timm", "torchvision", "ultralytics"))):
    collect_ignore_glob = ["*"]

# Or ultralytics would look for a network on import, and pip-install whatever it misses.
os.environ["YOLO_OFFLINE"] = "true"
os.environ["YOLO_AUTOINSTALL"] = "false"
