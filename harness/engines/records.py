"""What every engine sends back: a stream of tagged arrays. darknet/tap.c writes this format."""

import queue
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader

import numpy as np

from harness.errors import EngineError

# A tag from 0 up is a layer's index. Boxes are rows of x, y, w, h, class, score.
CANDIDATES = -1  # boxes before suppression
BOXES = -2  # boxes after suppression
PRINTED = -3  # boxes after suppression as the user's own darknet prints them; NaN where it does not
END = -4  # of one image
Record = tuple[int, np.ndarray]
NOTHING = np.zeros(0, np.float32)
_READ_AHEAD = 32  # records. Darknet's own buffers hold the rest of an image.


def read_records(stream: BufferedReader) -> Iterator[Record]:
    while len(header := stream.read(8)) == 8:
        tag, count = struct.unpack("=ii", header)
        if tag < END or count < 0:
            return
        values = np.empty(count, np.float32)
        if stream.readinto(values.data) < values.nbytes:
            return
        yield tag, values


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
        with suppress(queue.Empty):
            while True:
                waiting.get_nowait()
