"""The last line of a cfg that we write. It shows that replacing the file loses nobody's work."""

import hashlib
import re

from harness.formats import cfg

_WORDS = "# Written by darknet-harness, which replaces it only while it matches this checksum: "
_LINE = re.compile(rf"^{re.escape(_WORDS)}\w+[ \t\r]*(\n|\Z)", re.MULTILINE)
_DIGITS = 16


def unsigned(text: str) -> str:
    return _LINE.sub("", text).rstrip() + "\n"


def signed(text: str) -> str:
    body = unsigned(text)
    return f"{body}\n{_WORDS}{hashlib.sha256(cfg.encode(body)).hexdigest()[:_DIGITS]}\n"


def is_ours(text: str) -> bool:
    """Whether we wrote it and nobody has edited it since. Git may have changed its line ends."""
    text = text.replace("\r\n", "\n")
    return text == signed(text)
