"""The .names file, which has one class name a line, and how a model's names are found."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from harness.causes import Cause, Difference
from harness.errors import BadInput
from harness.facts import Basis, Claim, Fact
from harness.files import StrPath, read_utf8
from harness.formats.network import Network

MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class Names:
    """A network's class names, and where they came from."""

    labels: list[str]  # empty if none are known
    claim: Claim
    file: Path | None = None  # that they were read from
    conflict: Difference | None = None  # between that file and the model's own

    @property
    def deployed(self) -> tuple[str, bytes] | None:
        """The file's path and bytes."""
        return (str(self.file), self.file.read_bytes()) if self.file else None


def read_names(path: StrPath, count: int | None = None) -> list[str]:
    """Return the file's names. If `count` is given, refuse any other number of them."""
    return list(_by_line(path, count).values())


def _by_line(path: StrPath, count: int | None) -> dict[int, str]:
    """Return the names by their line numbers. Empty lines are left out."""
    text = read_utf8(path, "a names file", MAX_BYTES)
    if "\0" in text:
        raise BadInput(f"{path}: expected text, found binary data or UTF-16. Save it as UTF-8.")
    lines = enumerate(text.split("\n"), 1)
    names = {number: line.strip() for number, line in lines if line.strip()}
    if count is not None and len(names) != count:
        raise BadInput(
            f"{path}: expected {count} class names, found {len(names)}. Write one name a line, or "
            "pass this model's own file as --names."
        )
    return names


def find_names(
    net: Network, given: StrPath | None, stored: Sequence[str] = (), look_beside: bool = True
) -> Names:
    """Find the network's class names. `stored` are those that the model itself has.

    The first of these is taken: the `given` file, the file with the cfg's stem, the model's own
    names, and a stray file beside the cfg. A file that contradicts the model sets `conflict`.
    """
    if given:
        comparable = list(stored) if len(stored) == net.classes else []
        return _from_file(Path(given), net, comparable, Basis.GIVEN, str(given))
    if stored and len(stored) != net.classes:
        names = find_names(net, None, (), look_beside)
        return replace(names, conflict=_other_count(net, len(stored)) if net.heads else None)
    stored = list(stored)
    stem = Path(net.file).with_suffix("")
    namesake = stem.with_name(stem.name.removesuffix(".deploy") + ".names")  # also of our copy
    if look_beside and namesake.is_file():
        return _from_file(namesake, net, stored, Basis.GIVEN, f"{namesake}, beside the cfg")
    if look_beside and (stray := _stray_file(net)):
        detail = f"{stray}, the only file beside the cfg with {net.classes} names"
        names = _from_file(stray, net, stored, Basis.GUESSED, detail)
        if not stored or names.conflict:
            return names
    if stored:
        return Names(stored, Claim(Fact.NAMES, Basis.READ, "the model's own"))
    return Names([], Claim(Fact.NAMES, Basis.GUESSED, "none are known, so classes are numbered"))


def _other_count(net: Network, count: int) -> Difference:
    """Report that the model has `count` names, and the heads another number of classes.

    Heads may hold more than classes, such as landmarks or an angle.
    """
    head = net.heads[0]
    message = (
        f"{head.place('classes')}: darknet reads {net.classes} classes from this head, and the "
        f"model names {count}."
    )
    fix = (
        "Take any other outputs, such as landmarks, out of the heads. If the model's names are "
        "stale, pass the right ones as --names."
    )
    return Difference(Cause.NAMES, head.index, message, fix)


def _from_file(file: Path, net: Network, stored: list[str], basis: Basis, detail: str) -> Names:
    """Read the names from `file`, and compare them with the model's own if it has any."""
    lines = _by_line(file, net.classes)
    labels = list(lines.values())
    conflict = _conflict(file, lines, stored) if stored else None
    for in_file, in_model in zip(labels, stored, strict=False):
        if plain_name(in_file) != plain_name(in_model):
            detail += f", which has {in_file!r} where the model has {in_model!r}"
            break
    return Names(labels, Claim(Fact.NAMES, basis, detail), file, conflict)


def plain_name(name: str) -> str:
    """Return a name without case, blanks, hyphens or underscores, for comparing it."""
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


def _conflict(file: Path, lines: dict[int, str], stored: list[str]) -> Difference | None:
    """Report a name that the model gives to another class. A new one may be a translation."""
    numbers = {plain_name(name): number for number, name in enumerate(stored)}
    for number, (line, name) in enumerate(lines.items()):
        if plain_name(name) != plain_name(stored[number]) and plain_name(name) in numbers:
            message = (
                f"{file}, line {line}: this makes class {number} {name!r}. The model calls it "
                f"{stored[number]!r}, and {name!r} is its class {numbers[plain_name(name)]}."
            )
            fix = "Put the names in the model's order. If the file is right, pass --trust-cfg."
            return Difference(Cause.NAMES, None, message, fix)
    return None


def _stray_file(net: Network) -> Path | None:
    """Return the only file beside the cfg that has the right number of names, if any."""
    candidates = []
    for file in Path(net.file).parent.glob("*.names"):
        if file.with_suffix(".cfg").exists():  # it belongs to that one
            continue
        with suppress(BadInput, OSError):
            read_names(file, net.classes)
            candidates.append(file)
    return candidates[0] if len(candidates) == 1 else None


def dump_names(names: Sequence[str]) -> bytes:
    """Return the contents of a names file. An empty name becomes "class 3", or the like."""
    lines = (" ".join(name.split()) or f"class {number}" for number, name in enumerate(names))
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")
