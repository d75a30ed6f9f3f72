"""The order of a detection head's channels.

A head has one group of channels for each of its anchors, and each channel of a group is an
*entry*. In [yolo] and [region], the entries are x, y, width, height, objectness, and then one for
each class. [Gaussian_yolo] follows each of the box's four with its uncertainty. This mirrors
entry_index and entry_gaussian_index in darknet's layers.

YOLOv1's [detection] has no anchors, and stores its values in another order.
"""

from dataclasses import dataclass

from harness.formats.layer import Layer

# The entries of [yolo] and [region], which PyTorch's anchor-based detectors have too.
X = 0
Y = 1
WIDTH = 2
HEIGHT = 3
OBJECTNESS = 4
FIRST_CLASS = 5

CENTRE = slice(X, Y + 1)
SIZE = slice(WIDTH, HEIGHT + 1)
BOX_ENTRIES = 4  # x, y, width and height; or the distances to the left, top, right and bottom


@dataclass(frozen=True)
class HeadLayout:
    """Where one anchor's values lie. Indexing with a slice keeps the axis of the entries."""

    box: slice  # x, y, width and height
    uncertainties: slice | None  # of those four
    objectness: slice
    classes: slice

    @property
    def first_class(self) -> int:
        """The first class's entry, which is also the number of entries that are not classes."""
        return int(self.classes.start)

    def entry_count(self, class_count: int) -> int:
        """Return how many channels each anchor has."""
        return self.first_class + class_count

    def class_count(self, channels: int, anchor_count: int) -> int:
        """Return how many classes a head with so many channels and anchors has."""
        return channels // anchor_count - self.first_class


PLAIN_LAYOUT = HeadLayout(
    box=slice(X, HEIGHT + 1),
    uncertainties=None,
    objectness=slice(OBJECTNESS, OBJECTNESS + 1),
    classes=slice(FIRST_CLASS, None),
)
GAUSSIAN_LAYOUT = HeadLayout(
    box=slice(0, 8, 2),
    uncertainties=slice(1, 8, 2),
    objectness=slice(8, 9),
    classes=slice(9, None),
)


def layout_of(head: Layer) -> HeadLayout:
    """Return the layout of a head that has anchors."""
    return GAUSSIAN_LAYOUT if head.kind == "Gaussian_yolo" else PLAIN_LAYOUT
