"""The last line of a cfg that we write. It shows that replacing the file loses nobody's work."""

import hashlib
import re

from harness.formats import cfg

_WORDS = "# Written by darknet-harness, which replaces it only while it matches this checksum: "
# The cfg's own checksum, and then that of the names file that was written with it.
_LINE = re.compile(rf"^{re.escape(_WORDS)}(\w+)-?(\w*)[ \t\r]*(?:\n|\Z)", re.MULTILINE)
_DIGITS = 16  # of the hash. It only has to notice an edit, and guards against no attacker


def _checksum(data: bytes) -> str:
    """Return a short hash that ignores the kind of line ends, which Git may have changed."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()[:_DIGITS]


def unsigned(text: str) -> str:
    """Return the text without our checksum line."""
    return _LINE.sub("", text).rstrip() + "\n"


def signed(text: str, names: bytes = b"") -> str:
    """Return the text with a last line that has its checksum, and that of `names` if given."""
    body = unsigned(text)
    checksums = [_checksum(data) for data in (cfg.encode(body), names) if data]
    return f"{body}\n{_WORDS}{'-'.join(checksums)}\n"


def is_ours(text: str) -> bool:
    """Whether we wrote it and nobody has edited it since."""
    text = text.replace("\r\n", "\n")
    line = _LINE.search(text)
    return line is not None and line[1] == _checksum(cfg.encode(unsigned(text)))


def covers_names(text: str, names: bytes) -> bool:
    """Whether we wrote these names together with that cfg."""
    line = _LINE.search(text)
    return line is not None and line[2] == _checksum(names)
