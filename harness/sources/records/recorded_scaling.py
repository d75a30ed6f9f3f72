"""Find the mean and the deviation that a model or its checkpoint records of the preprocessing."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from harness.checkpoint.load import TIMM_RECORD, Checkpoint
from harness.checkpoint.settings import Settings, is_of_training, numbers_in, settings_in_text
from harness.checkpoint.unpickle import attributes, small_array
from harness.formats.layer import COLOUR_CHANNELS
from harness.sources.scaling import Scaling
from harness.sources.source import Source

MAX_BYTE = 255
RECORD_TOLERANCE = 0.01  # relative; the user may round a recorded mean or deviation
_INPUT_MEAN_KEY = re.compile(
    r"((img|image|pixel|input|data|dataset|rgb|norm|normali[sz]e)_)?means?"
)
# Settings for these have a mean and a deviation too.
_NOT_OF_IMAGES = re.compile(r"init_cfg|initiali|noise|target|label|loss|coder|teacher", re.I)
_OTHER_STATISTICS = re.compile(  # these may have three values by chance
    r"running|moving|(?<!letter)(?<!letter_)box|anchor|delta|metric|score|accuracy|latent|feat"
    r"|(?<![a-z])(acc|iou|bn)(?![a-z])",
    re.IGNORECASE,
)
_OF_IMAGES = re.compile(r"norm|transform|preproc", re.IGNORECASE)
_TO_RGB_KEYS = ("to_rgb", "bgr_to_rgb")  # OpenMMLab's, which reads BGR in 0..255
_SWITCH_KEYS = ("normalize", "normalise", "do_normalize")
_CONFIG_TEXT_KEYS = ("config", "cfg")


@dataclass(frozen=True)
class RecordedScaling:
    attribute: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classes: int | None  # of the training that it describes, if it says
    is_setting: bool = False  # it is the trainer's, and not an attribute of the model
    bgr: bool | None = None  # if it says. The values are in the order that the network was fed

    @property
    def scaling(self) -> Scaling:
        return Scaling(np.array(self.mean), np.array(self.std))

    @property
    def is_of_pretraining(self) -> bool:
        return self.attribute == TIMM_RECORD and not self.is_setting

    @property
    def place(self) -> str:
        owner = "checkpoint" if self.is_setting else "model"
        return f"the {owner}'s `{self.attribute}`"

    @property
    def rescales(self) -> bool:
        return any(self.mean) or set(self.std) != {1}

    @property
    def options(self) -> str:
        """The command-line options that state this scaling."""
        return f"--mean {_as_text(self.mean)} --std {_as_text(self.std)}"

    def __str__(self) -> str:
        values = f"the mean {_as_text(self.mean)} and the deviation {_as_text(self.std)}"
        return f"{values} of {self.place}"


def is_about(scaling: Scaling, other: Scaling) -> bool:
    """Say whether two scalings differ by no more than rounding."""
    values = [scaling.mean, scaling.std], [other.mean, other.std]
    return np.allclose(*values, RECORD_TOLERANCE, atol=1e-5)  # float32 leaves less than that of a 0


def recorded_scaling(source: Source) -> RecordedScaling | None:
    """Return the record in the trainer's settings, the user's module or the pickled model.

    The settings come first, since they describe the latest training.
    """
    channels = source.net.shape[0]
    if not source.checkpoint:
        return scaling_in([*source.whole_modules], channels)
    modules: list[object] = [*source.whole_modules, source.checkpoint.modules.get("")]
    return scaling_in_settings(source.checkpoint, channels) or scaling_in(modules, channels)


def scaling_in_settings(checkpoint: Checkpoint, channels: int) -> RecordedScaling | None:
    """Return the shallowest record among the trainer's settings, with its values for 0..1.

    A record whose name says that it is of the input outranks one that only has three values.
    """
    unnamed = None
    for path, settings in _settings_of_input(checkpoint):
        lowered = {key.lower(): value for key, value in settings.items() if isinstance(key, str)}
        if any(lowered.get(key) is False for key in _SWITCH_KEYS):
            continue
        for key in lowered:
            record = _setting(path, lowered, key, channels)
            if record and _is_named_as_input(path, key):
                return record
            if record and _is_of_colours(record.attribute, lowered, key):
                unnamed = unnamed or record
    return unnamed


def _settings_of_input(checkpoint: Checkpoint) -> Iterator[tuple[str, Settings]]:
    """Yield the settings that may describe the input, each with its path."""
    for path, settings in checkpoint.settings.items():
        if _NOT_OF_IMAGES.search(path) or TIMM_RECORD in path:
            continue
        yield path, settings
        for key in _CONFIG_TEXT_KEYS:
            for own in settings_in_text(settings.get(key)):
                yield f"{path}.{key}".lstrip("."), own


def _is_named_as_input(path: str, key: str) -> bool:
    is_likely_place = is_of_training(path) or _OF_IMAGES.search(path)
    return bool(is_likely_place and _INPUT_MEAN_KEY.fullmatch(key))


def _is_of_colours(place: str, settings: Settings, key: str) -> bool:
    """Say whether the pair has a value for each colour, and no name that says otherwise."""
    if _NOT_OF_IMAGES.search(place) or _OTHER_STATISTICS.search(place):
        return False
    if "." in key and isinstance(settings[key], Tensor):  # a buffer in a bare state dict
        return False
    pair = [numbers_in(settings[name], COLOUR_CHANNELS) for name in (key, _std_key(key))]
    return all(values is not None and values.size == COLOUR_CHANNELS for values in pair)


def _std_key(mean_key: str) -> str:
    return "std".join(mean_key.rsplit("mean", 1))


def _setting(path: str, settings: Settings, key: str, channels: int) -> RecordedScaling | None:
    """Return the record whose mean is under this key, if its values can be one."""
    prefix, word, _ = key.rpartition("mean")
    if not word:
        return None
    mean = _per_channel(settings[key], channels)
    std = _per_channel(settings.get(_std_key(key)), channels)
    if mean is None or std is None or not std.all():
        return None
    flags = [settings[flag] for flag in _TO_RGB_KEYS if isinstance(settings.get(flag), bool)]
    if flags or max(mean.max(), std.max()) > 1:
        mean = mean / MAX_BYTE
        std = std / MAX_BYTE
    elif not (prefix or mean.any()) and (std != 1).any():  # as for noise or initial weights
        return None
    bgr = not flags[0] if flags and channels > 1 else None
    place = f"{path}.{key}".lstrip(".")
    return RecordedScaling(place, _floats(mean), _floats(std), None, is_setting=True, bgr=bgr)


def _per_channel(thing: object, channels: int) -> np.ndarray | None:
    """Return a pixel value for each channel, or None if this is anything else."""
    values = numbers_in(thing, channels)
    if values is None or values.size not in (1, channels):
        return None
    if not ((values >= 0) & (values <= MAX_BYTE + 1)).all():  # some code divides by 256
        return None
    return np.broadcast_to(values.ravel(), channels)


def scaling_in(modules: list[object], channels: int) -> RecordedScaling | None:
    """Return the first record in these modules that has a value for each channel."""
    for module in modules:
        for attribute, record in _records(_state(module)):
            mean = small_array(record.get("mean"), channels)
            std = small_array(record.get("std"), channels)
            if mean is not None and std is not None and mean.size == std.size == channels:
                return RecordedScaling(attribute, _floats(mean), _floats(std), _classes(record))
    return None


def _classes(record: dict[Any, Any]) -> int | None:
    count = record.get("num_classes")
    return count if isinstance(count, int) else None


def _as_text(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.6g}" for value in values)


def _floats(values: np.ndarray) -> tuple[float, ...]:
    return tuple(values.ravel().tolist())


def _records(state: dict[Any, Any]) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Yield timm's dictionary, and each step of the Compose that ultralytics attaches."""
    yield TIMM_RECORD, attributes(state.get(TIMM_RECORD))
    steps = _state(state.get("transforms")).get("transforms")
    for step in steps if isinstance(steps, list) else ():
        yield "transforms", _state(step)


def _state(thing: object) -> dict[Any, Any]:
    """Return the attributes of a pickled object, or of a real one."""
    return attributes(thing) or getattr(thing, "__dict__", {})
