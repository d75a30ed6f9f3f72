"""Networks that a fork's library computes, and its command line cannot feed or show.

The function named for a fork is its `Fork.command_line`. It returns the end of a sentence that
starts with "The command line of ...", or "" if nothing is wrong.
"""

from harness.formats.layer import COLOUR_CHANNELS
from harness.formats.network import Network

_MOST_PICTURE_CHANNELS = 4  # red, green, blue and alpha


def original(net: Network) -> str:
    return _loads_three_channels(net)


def alexeyab(net: Network) -> str:
    channels = net.shape[0]
    if any(head.kind == "detection" for head in net.heads):
        return "prints no boxes for a [detection] layer"
    if not net.heads:
        return _loads_three_channels(net)
    if channels < COLOUR_CHANNELS:
        return "can crash when it draws a box on a grey image"
    return "loads at most four channels" if channels > _MOST_PICTURE_CHANNELS else ""


def hank(net: Network) -> str:
    if not net.heads:
        return "runs only detectors"
    return "" if net.shape[0] == 1 else _loads_three_channels(net)


def _loads_three_channels(net: Network) -> str:
    channels = net.shape[0]
    if channels == COLOUR_CHANNELS:
        return ""
    if channels == 1:
        return "feeds the red channel in place of grey"
    fate = "reads past the image" if channels > COLOUR_CHANNELS else "never sees the last"
    return f"always loads three channels, so the network {fate}"
