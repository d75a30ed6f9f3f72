"""These tests run the wheel where there is no OpenCV, as `tox -e installed` sets it up."""

from importlib.util import find_spec

if find_spec("cv2"):
    collect_ignore_glob = ["*"]
