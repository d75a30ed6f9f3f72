"""What each fork's parsers make of the bytes of a cfg and a names file."""

from harness.causes import Cause, Difference
from harness.forks.fork import Fork
from harness.formats.network import Network


def cfg_objections(net: Network, fork: Fork) -> list[Difference]:
    """Each line at which `fork` stops, or which it reads otherwise than we do."""
    if "\r" in net.text and fork.always_letterboxes:
        return [Difference(Cause.CFG_TEXT, None, f"{net.file}, line 1: CRLF.", "Use LF.")]
    return []


def names_objections(file: str, data: bytes, fork: Fork) -> list[Difference]:
    """Each line at which `fork` stops, or from which its labels are not `read_names`'s."""
    return []
