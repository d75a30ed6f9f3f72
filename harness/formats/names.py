"""Class names: one a line."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from harness.causes import Cause, Difference
from harness.errors import BadInput
from harness.facts import Basis, Claim, Fact
from harness.files import StrPath, existing
from harness.formats.network import Network

MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class Names:
    labels: list[str]  # empty if none are known
    claim: Claim
    file: Path | None = None  # that they were read from
    conflict: Difference | None = None  # between that file and the model's own

    @property
    def deployed(self) -> tuple[str, bytes] | None:
        """The file's path and bytes."""
        return (str(self.file), self.file.read_bytes()) if self.file else None


def read_names(path: StrPath, count: int | None = None) -> list[str]:
    return list(_by_line(path, count).values())


def _by_line(path: StrPath, count: int | None) -> dict[int, str]:
    try:
        text = existing(path, "a names file", MAX_BYTES).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(f"{path}: byte {error.start} is not UTF-8. Save it as UTF-8.") from None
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
    """From the given file, the one named as the cfg, the model, or a stray file beside the cfg."""
    if given:
        fitting = list(stored) if len(stored) == net.classes else []
        return _from_file(Path(given), net, fitting, Basis.GIVEN, str(given))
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
    """Heads may hold more than classes, such as landmarks or an angle."""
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
    lines = _by_line(file, net.classes)
    labels = list(lines.values())
    conflict = _conflict(file, lines, stored) if stored else None
    pairs = zip(labels, stored, strict=False)
    if renamed := [pair for pair in pairs if plain_name(pair[0]) != plain_name(pair[1])]:
        detail += f", which has {renamed[0][0]!r} where the model has {renamed[0][1]!r}"
    return Names(labels, Claim(Fact.NAMES, basis, detail), file, conflict)


def plain_name(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").replace("-", " ").split())


def _conflict(file: Path, lines: dict[int, str], stored: list[str]) -> Difference | None:
    """A name that the model gives to another class. A new name may just be a translation."""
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
    """The only file beside the cfg that has the right number of names."""
    fitting = []
    for file in Path(net.file).parent.glob("*.names"):
        if file.with_suffix(".cfg").exists():  # it belongs to that one
            continue
        with suppress(BadInput, OSError):
            read_names(file, net.classes)
            fitting.append(file)
    return fitting[0] if len(fitting) == 1 else None


def dump_names(names: Sequence[str]) -> bytes:
    lines = (" ".join(name.split()) or f"class {number}" for number, name in enumerate(names))
    return "".join(f"{line}\n" for line in lines).encode(errors="replace")
