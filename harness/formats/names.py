"""Class names: one a line."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.errors import BadInput
from harness.files import StrPath, existing
from harness.formats.network import Network

MAX_BYTES = 16 << 20


def read_names(path: StrPath, count: int | None = None) -> list[str]:
    try:
        text = existing(path, "a names file", MAX_BYTES).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path}: byte {error.start} is not UTF-8. Save it as UTF-8.") from None
    if "\0" in text:
        raise BadInput(f"{path}: expected text, found binary data or UTF-16. Save it as UTF-8.")
    names = [line.strip() for line in text.split("\n") if line.strip()]
    if count is not None and len(names) != count:
        raise BadInput(
            f"{path}: expected {count} class names, found {len(names)}. Write one name a line."
        )
    return names


def find_names(net: Network, path: StrPath | None, stored: Sequence[str] = ()) -> list[str]:
    """The given file's names, or those stored in the model, or a fitting file beside the cfg."""
    if not path and len(stored) == net.classes:
        return list(stored)
    path = path or names_beside(net)
    return read_names(path, net.classes) if path else []


def names_beside(net: Network) -> Path | None:
    """The only file with the right number of names, or else the one that is named as the cfg."""
    fitting = {}
    for file in Path(net.file).parent.glob("*.names"):
        with suppress(BadInput):
            read_names(file, net.classes)
            fitting[file.stem] = file
    return fitting.popitem()[1] if len(fitting) == 1 else fitting.get(Path(net.file).stem)


def dump_names(names: Sequence[str]) -> bytes:
    return "".join(" ".join(name.split()) + "\n" for name in names).encode()
