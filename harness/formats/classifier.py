"""Whether a network ends in class scores, and the [softmax] that darknet's commands expect."""

from harness.formats import cfg, signature
from harness.formats.editing import is_helper, title
from harness.formats.network import Network, parse_network

SOFTMAX_NOTE = "The cfg ends in [softmax], so its outputs are probabilities."


def gives_vector(net: Network) -> bool:
    """Whether its only output is one number for each of several classes or features."""
    channels, height, width = net.output.shape
    return not net.heads and len(net.outputs) == 1 and channels > 1 and height == width == 1


def gives_probabilities(net: Network) -> bool:
    return net.output.kind == "softmax" or net.output.options.get("activation") == "logistic"


def gives_logits(net: Network) -> bool:
    """Whether it ends in class scores that still need a softmax.

    Such scores come from a linear layer, or as in SqueezeNet from a pool after a convolution
    without a batch norm. A backbone's features end in an activation or a norm instead.
    """
    if not gives_vector(net) or gives_probabilities(net) or has_loss(net):
        return False
    last = net.output
    if last.kind == "avgpool" and last.index:
        pooled = net.layers[last.index - 1]
        return pooled.kind == "convolutional" and not pooled["batch_normalize"]
    is_models_layer = bool(last.arrays) and not is_helper(title(net, last))
    return is_models_layer and last.options.get("activation") == "linear"


def has_loss(net: Network) -> bool:
    """Whether darknet has something to train it by."""
    return bool(net.heads) or net.layers[-1].kind in ("softmax", "cost")


def with_softmax(net: Network) -> Network:
    section = cfg.Section("softmax", title=f"{len(net.layers)}: the classes' probabilities")
    return parse_network(f"{signature.unsigned(net.text)}\n{cfg.dump([section])}", net.file)
