"""Run an ONNX file in ONNX Runtime: ours, or another converter's in the same layout."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.detection.detections import Candidates
from harness.engines.job import cores
from harness.errors import BadInput
from harness.files import StrPath, existing
from harness.formats import onnx_layout as layout
from harness.formats.layer import BATCH_AXES, Shape, dims
from harness.images import FITS

_STANDARD_DOMAINS = ("", "ai.onnx")
_INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}
_ONLY_FATAL = 4  # ONNX Runtime's log level. Its errors reach us as exceptions too
_CONVERT_AGAIN = "Convert the model with `darknet-harness convert`."


class OnnxModel:
    """An ONNX file, ready to run. Opening it reads no other file and loads no library.

    Attributes:
        shape: The input's channels, height and width.
        names: The class names. Empty if the file has none.
        fit: How an image is brought to `shape`. None if the file does not say.
    """

    def __init__(self, path: StrPath, shape: Shape | None = None, threads: int = 0) -> None:
        """`shape` serves where the file leaves the size open. `threads` defaults to every core."""
        self.path = Path(path)
        self._session = _open_session(self.path, threads or cores())
        self._input = self._only_input()
        self.shape = self._input_shape(shape)
        self.output_names: list[str] = [each.name for each in self._session.get_outputs()]
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.names = _names(metadata.get(layout.NAMES, ""))
        self.fit: str | None = metadata[layout.FIT] if metadata.get(layout.FIT) in FITS else None

    @property
    def is_detector(self) -> bool:
        return {layout.BOXES, layout.CONFS} <= set(self.output_names)

    def run(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        """Every output by its name, for images as [batch, channels, height, width]."""
        feed = {self._input.name: np.asarray(batch, _INPUT_TYPES[self._input.type])}
        try:
            outputs = self._session.run(None, feed)
            arrays = [np.asarray(output, np.float32) for output in outputs]
        except Exception as error:  # its exceptions have no common base
            raise _runtime_refusal(self.path, "run", error) from None
        return dict(zip(self.output_names, arrays, strict=True))

    def candidates(self, image: np.ndarray) -> Candidates:
        """A detector's boxes for one image, given as [1, channels, height, width]."""
        if not self.is_detector:
            raise BadInput(
                f"{self.path}: expected the outputs {layout.BOXES} and {layout.CONFS}, found "
                f"{', '.join(self.output_names)}. {_CONVERT_AGAIN}"
            )
        outputs = self.run_one(image)
        corners = outputs[layout.BOXES]
        scores = outputs[layout.CONFS]
        if scores.ndim != 3 or corners.shape != (*scores.shape[:2], 1, 4):
            raise BadInput(
                f"{self.path}: expected boxes as batch×rows×1×4 and confs as batch×rows×classes, "
                f"found {dims(corners.shape)} and {dims(scores.shape)}. {_CONVERT_AGAIN}"
            )
        return Candidates(_centred(corners[0, :, 0]), scores[0])

    def output(self, image: np.ndarray) -> np.ndarray:
        """A classifier's scores for one image. Of several outputs, the last, as in darknet."""
        return self.run_one(image)[self.output_names[-1]][0]

    def run_one(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """As `run`, for one image. A file with a fixed batch gets as many copies as it needs."""
        batch = self._input.shape[0]
        outputs = self.run(image.repeat(batch, 0) if _is_fixed(batch) else image)
        return {name: np.atleast_1d(output)[:1] for name, output in outputs.items()}

    def _only_input(self) -> Any:
        """Return the file's input. Refuses any but a single batch of images, in floats."""
        inputs = self._session.get_inputs()
        takes_one_batch = len(inputs) == 1 and len(inputs[0].shape) == BATCH_AXES
        if not takes_one_batch or inputs[0].type not in _INPUT_TYPES:
            found = "; ".join(f"{each.type} {each.shape}" for each in inputs) or "none"
            raise BadInput(
                f"{self.path}: expected one input of floats, as batch×channels×height×width, "
                f"found {found}. {_CONVERT_AGAIN}"
            )
        return inputs[0]

    def _input_shape(self, default: Shape | None) -> Shape:
        """Return the input's channels, height and width, with `default` for open sizes."""
        sizes = list(self._input.shape[1:])
        for axis, size in enumerate(sizes):
            if _is_fixed(size):
                continue
            if default is None:
                raise BadInput(f"{self.path}: it leaves the input's size open. Pass --size.")
            sizes[axis] = default[axis]
        channels, height, width = sizes
        return channels, height, width


def _is_fixed(size: object) -> bool:
    """Whether a size is a number. An open one is a name, or None."""
    return isinstance(size, int) and size > 0


@np.errstate(invalid="ignore", over="ignore")
def _centred(corners: np.ndarray) -> np.ndarray:
    """Turn corners into centres and sizes."""
    top_left, bottom_right = np.split(corners.astype(np.float64), 2, axis=1)
    return np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])


def _names(text: str) -> list[str]:
    """Read our JSON list of class names. Other converters put other things under the same key."""
    try:
        names = json.loads(text)
    except (ValueError, RecursionError):
        return []
    is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return names if is_list else []


def _open_session(path: Path, threads: int) -> Any:
    """Vet a file's bytes, and load those same bytes into ONNX Runtime."""
    runtime = layout.from_extra("onnxruntime")
    data = existing(path, "an ONNX file", layout.MAX_BYTES).read_bytes()
    _require_self_contained(path, data)
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ONLY_FATAL
    # The bytes that were vetted must not be read as the runtime's own format.
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # Between images its threads would otherwise spin, and slow down whatever else runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return runtime.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=0)
    except Exception as error:  # its exceptions have no common base
        raise _runtime_refusal(path, "load", error) from None


def _runtime_refusal(path: Path, verb: str, error: Exception) -> BadInput:
    reason = " ".join(str(error).split())[-300:].rstrip(".")
    return BadInput(f"{path}: ONNX Runtime cannot {verb} it: {reason}. {_CONVERT_AGAIN}")


def _require_self_contained(path: Path, data: bytes) -> None:
    """Refuse a file that would make the runtime read another file or load a plugin."""
    onnx = layout.from_extra("onnx")
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise BadInput(
            f"{path}: expected an ONNX file, found something else or only a part of one. Check "
            "the path, or download the file again."
        ) from None
    for part in _parts(model):
        if isinstance(part, onnx.TensorProto) and part.data_location == part.EXTERNAL:
            raise BadInput(
                f"{path}: the tensor {part.name!r} is kept in another file, which we do not open. "
                "If you trust it, make one file with onnx.save(onnx.load(OLD), NEW)."
            )
        if isinstance(part, onnx.NodeProto) and part.domain not in _STANDARD_DOMAINS:
            raise BadInput(
                f"{path}: expected standard operators, found {part.op_type!r} from "
                f"{part.domain!r}. Export it without custom operators or plugins."
            )


def _parts(message: Any) -> Iterator[Any]:
    """Every message within one, since subgraphs, attributes and functions hold tensors too."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if not hasattr(value, "DESCRIPTOR"):  # a list of messages
            for item in value:
                yield from _parts(item)
        elif message.HasField(field.name):
            yield from _parts(value)
