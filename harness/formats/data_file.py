"""The .data file, which tells darknet's commands where the class names and the images are."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.files import StrPath
from harness.formats import cfg, signature
from harness.formats.names import dump_names, plain_name
from harness.formats.network import Network
from harness.formats.outputs import Output

_TOP = 5  # classes that `classifier predict` prints. The original crashes on more than there are
# option_list.c:read_data_cfg deletes blanks, also inside a path. To hank-ai's, # starts a comment.
_UNREADABLE = re.compile(r"[\s#]")
_PLACEHOLDER = re.compile(r"class ?\d+")  # our name for a class whose own is not known


@dataclass(frozen=True)
class DataFile:
    """A .data file that is yet to be written, and the paths that it names."""

    path: Path
    folder: Path  # that darknet must run in, since the file's paths start there
    train_list: Path
    backup: Path
    labels: list[str]  # numbered, if no names are known
    files: tuple[tuple[Output, bytes], ...]  # what to write. Nothing, if the user has their own

    def from_folder(self, path: StrPath) -> str:
        """Return `path` as darknet has to be given it when it runs in `folder`."""
        return os.fspath(path) if self.folder == Path() else os.path.relpath(path, self.folder)


def plan_data_file(
    weights: Path, net: Network, labels: Sequence[str], names_file: StrPath | None
) -> DataFile:
    """Plan the .data file beside `weights`. If the user has their own there, plan no writing.

    It names `names_file` if darknet can read that path, and otherwise a copy of the labels.
    """
    whole_stem = weights.name.removesuffix(".weights")
    stem = _UNREADABLE.sub("_", whole_stem)
    folder = weights.parent if _UNREADABLE.search(str(weights.parent)) else Path()
    planned = DataFile(
        path=weights.with_name(f"{whole_stem}.data"),
        folder=folder,
        train_list=weights.with_name(f"{stem}.train.txt"),
        backup=weights.with_name(f"{stem}.backup"),  # beside the weights, training replaces them
        labels=list(labels) or _numbered(net.classes),
        files=(),
    )
    if planned.path.exists() and not _is_ours(planned.path):
        return planned
    files = []
    copied_labels = b""
    if not names_file or _UNREADABLE.search(planned.from_folder(names_file)):
        # Not a .names file, or numbers would later pass for the model's own names.
        names_file = weights.with_name(f"{stem}.labels")
        copied_labels = dump_names(planned.labels)
        files.append((_labels_output(names_file, copied_labels, planned.path), copied_labels))
    text = signature.signed(_text(planned, net, planned.from_folder(names_file)), copied_labels)
    files.append((Output(planned.path, "a .data file as we wrote it", _is_ours), cfg.encode(text)))
    return replace(planned, files=tuple(files))


def disagreement(data: DataFile) -> str:
    """Say how a user's own file differs from the model, as in "does not have classes=3", or ""."""
    text = _read(data.path)
    count = len(data.labels)
    if _stated(text, "classes", r"\d+") != str(count):
        return f"does not have classes={count}"
    for key in ("names", "labels"):  # `classifier train` reads the second
        file = _stated(text, key, r"[^\s#]+")
        if file and (problem := _names_problem(data.folder / file, data.labels)):
            return f"has {key}={file}, which {problem}"
    return ""


def _stated(text: str, key: str, value_pattern: str) -> str:
    """Return the key's first value, which is the one that darknet takes, or ""."""
    found = re.search(rf"^\s*{key}\s*=[ \t]*({value_pattern})", text, re.MULTILINE)
    return found[1] if found else ""


def _names_problem(path: Path, labels: list[str]) -> str:
    """Say how the file's names differ from `labels`, or return "". Darknet counts empty lines."""
    names = _read(path).removeprefix("\N{BYTE ORDER MARK}").rstrip().splitlines()
    if len(names) < len(labels):
        return f"is missing or has fewer than {len(labels)} names"
    for number, (name, label) in enumerate(zip(names, labels, strict=False)):
        if plain_name(name) != plain_name(label) and not _PLACEHOLDER.fullmatch(label):
            return f"calls class {number} {name.strip()!r} where the model has {label!r}"
    return ""


def _text(planned: DataFile, net: Network, names: str) -> str:
    values = {"classes": str(net.classes), "names": names}
    if not net.heads:
        values |= {"labels": names, "top": str(min(_TOP, net.classes))}
    values["train"] = planned.from_folder(planned.train_list)
    values["backup"] = planned.from_folder(planned.backup)
    return "".join(f"{key}={value}\n" for key, value in values.items())


def _numbered(count: int) -> list[str]:
    """Return names such as class07, for classes that have none.

    They are all of one length, since training looks for each name anywhere in an image's path.
    """
    digits = len(str(count - 1))
    return [f"class{number:0{digits}}" for number in range(count)]


def _is_ours(path: Path) -> bool:
    return signature.is_ours(_read(path))


def _read(path: Path) -> str:
    """Return the file's text, or "" if it cannot be darknet's.

    Other programs use the suffix .data for large files.
    """
    is_small_file = path.is_file() and path.stat().st_size <= cfg.MAX_BYTES
    return cfg.read_text(path) if is_small_file else ""


def _labels_output(path: Path, labels: bytes, data_file: Path) -> Output:
    """Return the output for a copy of the labels.

    It may replace the same labels, or those that we wrote with `data_file`.
    """

    def may_replace(old: Path) -> bool:
        found = old.read_bytes()
        if found == labels:
            return True
        return signature.covers_names(_read(data_file), found)

    return Output(path, "this model's class names", may_replace)
