"""Find the anchors that a checkpoint records, wherever it keeps them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.checkpoint.load import Checkpoint
from harness.checkpoint.settings import numbers_in
from harness.checkpoint.unpickle import attributes, small_array
from harness.sources.records.pickled import own_modules
from harness.sources.source import Source
from harness.torch_private import BUFFERS_TABLE

NAMES = ("anchors", "anchor_vec", "anchor_wh", "anchor_grid")
MOST_NUMBERS = 256  # a larger tensor is a grid of boxes, and no list of anchors
TOLERANCE = 2e-3  # half precision keeps a number to one part in 2048, and may round it twice


@dataclass(frozen=True)
class AnchorRecord:
    """Numbers in a checkpoint that may be anchors, and where they are."""

    owner: str  # the path of the module that holds it
    name: str
    values: np.ndarray
    entry: str = ""  # the path of the settings that hold it, if they are not at the top

    @property
    def key(self) -> str:
        return ".".join(filter(None, (self.entry, self.owner, self.name)))

    @property
    def pairs(self) -> np.ndarray:
        return self.values.reshape(-1, 2)

    @property
    def is_flat(self) -> bool:
        """Whether it is one list, as in a cfg, instead of a list for each head."""
        shape = self.values.squeeze().shape
        return len(shape) == 1 or shape[1:] == (2,)


def anchor_records(source: Source, checkpoint: Checkpoint) -> Iterator[AnchorRecord]:
    """Yield the model's records and then the settings', less those that the user's module holds.

    Those are compared with the cfg when the module is matched to it.
    """
    own = own_modules(source)
    for record in itertools.chain(_model_records(checkpoint), settings_records(checkpoint)):
        held = small_array(getattr(own.get(record.owner), record.name, None), MOST_NUMBERS)
        is_judged = record.name == "anchors" or source.has_own_boxes
        is_in_module = held is not None and are_close(held, record.values)
        if not (is_judged and is_in_module):
            yield record


def _model_records(checkpoint: Checkpoint) -> Iterator[AnchorRecord]:
    """Yield the records in the pickled modules' attributes and buffers, and in the tensors."""
    held: dict[tuple[str, str], object] = {}
    for path, module in checkpoint.modules.items():
        state = attributes(module)
        for holder in (state, attributes(state.get(BUFFERS_TABLE))):
            held |= {(path, name): holder[name] for name in NAMES if name in holder}
    for key, tensor in checkpoint.tensors.items():
        owner, _, name = key.rpartition(".")
        if name in NAMES:
            held[owner, name] = tensor
    for (owner, name), value in held.items():
        values = small_array(value, MOST_NUMBERS)
        if values is not None and _are_sizes(values):
            yield AnchorRecord(owner, name, values)


def settings_records(checkpoint: Checkpoint) -> Iterator[AnchorRecord]:
    """Yield the records in the entries beside the model, such as `args` or `config`."""
    for entry, settings in checkpoint.settings.items():
        for name in NAMES:
            values = numbers_in(settings.get(name), MOST_NUMBERS)
            if values is not None and _are_sizes(values):
                yield AnchorRecord("", name, values, entry)


def _are_sizes(values: np.ndarray) -> bool:
    """Whether these can be widths and heights, unlike a count, a placeholder or boxes' corners."""
    in_pairs = values.size > 0 and values.size % 2 == 0
    return in_pairs and bool(np.isfinite(values).all() and (values > 0).all())


def are_close(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, TOLERANCE)
