"""What every engine sends back: a stream of tagged arrays. darknet/tap.c writes this format.

For each image an engine sends the layers that it can show, in order, then its boxes at each stage
that it can show, and then END. A layer's tag is its index. The other tags are negative only so
that they cannot be taken for one.
"""

import queue
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader

import numpy as np

from harness.detection.detections import Detections
from harness.errors import EngineError

# Boxes are rows of x, y, w, h, class, score.
CANDIDATES = -1  # boxes before suppression
BOXES = -2  # boxes after suppression
PRINTED = -3  # boxes after suppression as the user's own darknet prints them; NaN where it does not
END = -4  # of one image
BOX_STAGES = (CANDIDATES, BOXES, PRINTED)

Record = tuple[int, np.ndarray]  # a tag and its values
NOTHING = np.zeros(0, np.float32)
_HEADER = struct.Struct("=ii")  # the tag, and how many floats follow
_READ_AHEAD = 32  # records. Darknet's own buffers hold the rest of an image.


def read_records(stream: BufferedReader) -> Iterator[Record]:
    """Yield whole records, until the stream ends or holds something else."""
    while len(header := stream.read(_HEADER.size)) == _HEADER.size:
        tag, count = _HEADER.unpack(header)
        is_known_tag = tag >= 0 or tag in (*BOX_STAGES, END)
        if not is_known_tag or count < 0:
            return
        values = np.empty(count, np.float32)
        if stream.readinto(values.data) < values.nbytes:
            return
        yield tag, values


class ImageRecords:
    """One image's part of the stream, read only as far as is needed.

    A model may reach its layers in another order than darknet, so earlier ones wait here.
    """

    def __init__(self, records: Iterator[Record]) -> None:
        self._records = records
        self._layers: dict[int, np.ndarray] = {}
        self._boxes: dict[int, np.ndarray] = {}
        self._next_layer = 0  # every layer before this one has been sent or skipped
        self._has_ended = False

    def take_layer(self, index: int) -> np.ndarray | None:
        """Return a layer's output, once. None if the engine does not show that layer."""
        while index >= self._next_layer and not self._has_ended:
            self._read_one()
        return self._layers.pop(index, None)

    def take_boxes(self) -> dict[int, Detections]:
        """Read to the image's end, and return the boxes of each stage that the engine shows."""
        while not self._has_ended:
            self._read_one()
        return {stage: Detections.from_rows(rows) for stage, rows in self._boxes.items()}

    def _read_one(self) -> None:
        tag, values = next(self._records)
        if tag == END:
            self._has_ended = True
        elif tag in BOX_STAGES:
            self._boxes[tag] = values
        else:
            self._layers[tag] = values
            self._next_layer = max(self._next_layer, tag + 1)


@contextmanager
def prefetched(records: Iterator[Record], timeout: float) -> Iterator[Iterator[Record]]:
    """Read ahead in a thread, so that the engine and PyTorch work at the same time."""
    waiting: queue.Queue[Record | Exception] = queue.Queue(_READ_AHEAD)
    stopped = threading.Event()

    def fill() -> None:
        try:
            for record in records:
                waiting.put(record)
                if stopped.is_set():
                    return
            raise EngineError("The engine stopped before the last image.")
        except Exception as error:
            waiting.put(error)

    def drain() -> Iterator[Record]:
        while True:
            try:
                item = waiting.get(timeout=timeout)
            except queue.Empty:
                raise EngineError(
                    f"The engine gave no output for {timeout:g} seconds and was stopped. "
                    "If it is only slow, raise --timeout."
                ) from None
            if isinstance(item, Exception):
                raise item
            yield item

    threading.Thread(target=fill, daemon=True).start()
    try:
        yield drain()
    finally:
        stopped.set()
        with suppress(queue.Empty):  # so that a thread which waits for room can stop
            while True:
                waiting.get_nowait()
