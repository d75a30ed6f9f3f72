"""A cfg that a fork accepts."""

from collections.abc import Sequence

from harness.forks.fork import Fork
from harness.formats import cfg
from harness.formats.kinds import CV, KINDS, H
from harness.formats.network import Network

TREE_FILE = "net.tree"


def tidied(net: Network, forks: Sequence[Fork]) -> str:
    """The cfg's text with the fewest changes that let each of `forks` read it as we do."""
    return net.text.removeprefix("\ufeff").replace("\r\n", "\n")


def clean_cfg(net: Network, fork: str) -> str:
    """The network as `fork` must be given it: batch 1, Unix line ends, no comments."""
    c, h, w = net.shape
    size = {"batch": 1, "subdivisions": 1, "channels": c, "height": h, "width": w}
    sections = [cfg.Section("net", {key: str(value) for key, value in size.items()})]
    for layer in net.layers:
        keys = KINDS[layer.kind].keys
        if fork == CV:
            # Its defaults are not darknet's, and its heads would threshold and suppress.
            names = [n for n in keys if fork in keys[n].forks and layer[n] not in (None, "")]
            values = {name: cfg.spell(layer[name]) for name in names}
            values |= {"thresh": "0", "nms_threshold": "0"} if layer.is_head else {}
        elif fork == H:
            # It stops at any key that it does not know, and at 1e-5 or +1.
            names = [n for n in layer.section.values if n in keys and fork in keys[n].forks]
            values = {name: cfg.spell(layer[name]) for name in names}
        else:
            # The user's own spelling, so that darknet's parser checks ours. `map` names a file.
            values = {k: v.removesuffix(",") for k, v in layer.section.values.items() if k != "map"}
        if values.get("tree"):
            values["tree"] = TREE_FILE
        sections.append(cfg.Section(layer.kind, values))
    return cfg.dump(sections)
