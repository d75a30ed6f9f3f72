"""Read a --mapping file, and find the modules that it names."""

import json
from collections import Counter
from dataclasses import dataclass, field

from harness.checkpoint.units import Unit, join_norms
from harness.errors import BadInput
from harness.files import StrPath, existing
from harness.formats.network import Network

MAX_BYTES = 4 << 20  # far more than any network's mapping takes
_EXAMPLE = 'Write JSON such as {"0": "stem.conv", "1": ["conv1", "bn1"], "ignore": ["aux.*"]}.'


@dataclass(frozen=True)
class MappingFile:
    """What a mapping file says. The default stands for no file."""

    path: str = ""
    # By layer: the name of one module, or those of a kernel and of its batch norm.
    modules: dict[int, list[str]] = field(default_factory=dict)
    ignore: list[str] = field(default_factory=list)  # patterns of keys

    def place(self, parts: list[Unit]) -> tuple[dict[int, Unit], list[Unit]]:
        """Return the units that the file gives to layers, and the others in their order."""
        unused = list(parts)
        placed = {}
        # The user's own pairs come first, so that `join_norms` cannot take them apart.
        for index, names in self.modules.items():
            if len(names) > 1:
                kernel = self._take(unused, names[0])
                norm = self._take(unused, names[1])
                placed[index] = kernel.joined(norm)
        unused = join_norms(unused)
        for index, names in self.modules.items():
            if index not in placed:
                placed[index] = self._take(unused, names[0])
        return placed, unused

    def _take(self, unused: list[Unit], name: str) -> Unit:
        """Remove and return the unit with this name or key, or else the only one inside it."""
        module = name.removeprefix("module.").removesuffix(".weight")
        exact = [unit for unit in unused if unit.name == module or name in unit.keys.values()]
        found = exact or [unit for unit in unused if unit.name.startswith(f"{module}.")]
        if len(found) != 1:
            raise BadInput(
                f"{self.path}: expected {name!r} to name one unused module of the checkpoint, "
                f"found {len(found)}. `inspect` lists the keys."
            )
        unused.remove(found[0])
        return found[0]


def read_mapping_file(path: StrPath, net: Network) -> MappingFile:
    """Read a --mapping file. Each key but "ignore" must be the index of a layer with weights."""
    try:
        entries = _parse(existing(path, "a mapping file", MAX_BYTES).read_bytes())
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise BadInput(f"{path}: not a mapping ({error}). {_EXAMPLE}") from None
    ignore = entries.pop("ignore", [])
    indices = {str(layer.index) for layer in net.weighted}
    for key, names in entries.items():
        if key not in indices or not names:
            raise BadInput(f"{path}: {key!r} maps no layer with weights in {net.file}. {_EXAMPLE}")
    return MappingFile(str(path), {int(key): names for key, names in entries.items()}, ignore)


def _parse(data: bytes) -> dict[str, list[str]]:
    """Return each entry as a list of names. JSON of another form raises what Python makes of it."""
    entries = {}
    for key, value in json.loads(data, object_pairs_hook=_without_repeats).items():
        names = [value] if isinstance(value, str) else list(value)
        entries[key.strip()] = [name.strip() for name in names]
    return entries


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Return a JSON object as a dict. By itself, `json` would keep the last of two equal keys."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is there twice")
    return dict(pairs)
