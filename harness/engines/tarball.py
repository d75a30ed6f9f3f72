"""Darknet's source: Debian's tarball from apt, a file or a mirror, checked against its SHA-256."""

import hashlib
import re
import shutil
from pathlib import Path

from filelock import FileLock

from harness.console import say
from harness.engines.folders import cache
from harness.engines.local import run_commands
from harness.engines.settings import Settings
from harness.errors import EngineError
from harness.files import existing, sha256, shipped, write_bytes

_POOL = "pool/main/d/darknet"  # its folder on every Debian mirror
_MOST_BYTES = 32 << 20  # ten times its size
_SILENCE = 30  # seconds that a mirror may take to answer


class BadSource(EngineError):
    """What --source names is not darknet's source. No other engine hides that mistake."""


def source_tarball(settings: Settings) -> Path:
    """Return the cached tarball, fetching it if need be."""
    target = cache() / "source.tar.xz"
    with FileLock(cache() / "source.lock"):
        if settings.source:
            write_bytes(target, _given(settings.source))
        elif not (target.is_file() and sha256(target) == _pinned("SHA256")):
            _fetch_with_apt(target)
    return target


def _pinned(name: str) -> str:
    """Read a variable of source.sh, which holds the pins because a container runs it alone."""
    (value,) = re.findall(rf"^{name}=(\S+)$", shipped("darknet/source.sh").read_text(), re.M)
    return value


def _fetch_with_apt(target: Path) -> None:
    if not shutil.which("apt-get"):
        raise EngineError(
            "There is no apt here to fetch darknet's source. Pass --source with the URL of a "
            f"Debian mirror, or with your copy of {_pinned('NAME')}."
        )
    partial = target.with_suffix(".partial")
    run_commands("Fetching darknet's source", ["sh", shipped("darknet/source.sh"), partial])
    partial.replace(target)


def _given(source: str) -> bytes:
    """Return the bytes of the file or URL that --source names, if they are the pinned ones."""
    if re.match("https?://", source, re.IGNORECASE):
        data = _download(source)
    else:
        data = existing(source, "darknet's source", _MOST_BYTES).read_bytes()
    found = hashlib.sha256(data).hexdigest()
    if found != _pinned("SHA256"):
        raise BadSource(
            f"--source: expected {_pinned('NAME')} with SHA-256 {_pinned('SHA256')}, found "
            f"{found}. Download it again, or name another mirror."
        )
    return data


def _download(url: str) -> bytes:
    """Download the tarball. `url` is its own, its folder's, or the mirror's top."""
    import http.client
    import urllib.request

    if ".tar.xz" not in url:
        top = url.rstrip("/").removesuffix(f"/{_POOL}")
        url = f"{top}/{_POOL}/{_pinned('NAME')}"
    say("Downloading darknet's source.")
    try:
        with urllib.request.urlopen(url, timeout=_SILENCE) as response:
            return response.read(_MOST_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise BadSource(
            f"{url}: cannot download darknet's source ({error}). Give --source a Debian mirror's "
            "URL, which usually ends in /debian."
        ) from None
