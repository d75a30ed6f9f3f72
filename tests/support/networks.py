"""Small random networks, and fixed ones that between them use every kind and key."""

from hypothesis import assume
from hypothesis import strategies as st

from harness import BadInput
from harness.forks.known import FORKS
from harness.forks.support import misreadings
from harness.forks.text import cfg_objections
from harness.formats.kinds import ACTIVATIONS, P
from harness.formats.network import parse_network

ANCHORS = "anchors=4,6,9,7,12,14 num=3 classes=2"


def conv(filters, size=3, activation="leaky", more="batch_normalize=1"):
    return f"[convolutional] filters={filters} size={size} pad=1 activation={activation} {more} "


def head(filters, activation="linear"):
    return conv(filters, 1, activation, "")


def meaning(net):
    """All that a network computes with, apart from how its cfg is written."""
    layers = [
        (layer.kind, layer.input_indices, layer.shape, _settings(layer)) for layer in net.layers
    ]
    return net.shape, net.letter_box, layers


def _settings(layer):
    switches = ("batch_normalize", "softmax", "new_coords")
    return {key: bool(x) if key in switches else x for key, x in layer.options.items()}


def _activations(fork):
    # A staircase jumps on a rounding error, so it is tested on its own.
    names = [name for name, forks in ACTIVATIONS.items() if fork in forks and name != "stair"]
    return "".join(conv(4, 1, name) + "[route] layers=0 " for name in names)


START = conv(4, more="batch_normalize=1 stride=2")
NEWER = {
    "routes": START
    + "[route] layers=-1 groups=2 group_id=1 "
    + conv(4, 3, "mish", "dilation=2")
    + conv(4, 1, "swish", "stride=2")
    + "[upsample] stride=2 scale=0.5 [route] layers=-1,0 [reorg3d] stride=2 "
    + "[local_avgpool] size=3 stride=1 [maxpool] size=2 stride_x=2 stride_y=1 "
    + head(21, "logistic")
    + f"[yolo] {ANCHORS} new_coords=1 scale_x_y=2.0 nms_kind=diounms beta_nms=0.7",
    "gates": START
    + "[avgpool] "
    + head(4, "logistic")
    + "[scale_channels] from=0 "
    + head(1, "logistic")
    + "[scale_channels] from=-2 scale_wh=1 "
    + head(4, "logistic")
    + "[sam] from=-2 "
    + conv(4)
    + conv(4, more="batch_normalize=1 share_index=-1")
    + "[shortcut] from=-2,-3 weights_type=per_channel weights_normalization=softmax "
    + "[shortcut] from=-2 weights_type=per_feature weights_normalization=relu activation=swish "
    + "[maxpool] size=2 stride=2 "
    + head(21)
    + f"[yolo] {ANCHORS} scale_x_y=1.2 nms_kind=greedynms",
    "gaussian": START + "[maxpool] size=4 stride=4 " + head(33) + f"[Gaussian_yolo] {ANCHORS}",
    "region": START + "[maxpool] size=4 stride=4 " + head(21) + f"[region] {ANCHORS} softmax=1",
}
OLDER = {
    "classifier": "[crop] crop_height=28 crop_width=24 "
    + conv(8, 5)
    + "[normalization] size=3 alpha=0.1 [activation] activation=elu [reorg] stride=2 "
    + "[maxpool] size=3 stride=3 [local] filters=3 size=3 pad=1 activation=relu [dropout] "
    + "[connected] output=12 batch_normalize=1 activation=tanh "
    + "[softmax] groups=2 temperature=2 [cost]",
    "detection": START
    + "[maxpool] size=4 stride=4 [connected] output=48 activation=linear "
    + "[detection] classes=2 num=2 side=2 coords=4 rescore=1 sqrt=1",
}
ORIGINAL = {
    "extras": START
    + conv(6, more="stride=2")
    + "[shortcut] from=0 alpha=0.5 beta=2 [l2norm] [logistic] [upsample] [shortcut] from=1 "
    + conv(8)
    + "[reorg] stride=2 reverse=1 [reorg] extra=3",
    "region": START + head(21) + f"[region] {ANCHORS}",
    "stair": conv(2, 1, "stair", ""),
}


def fixed(fork):
    """By name, for an input of 64×32."""
    own = {
        "pjreddie": OLDER | ORIGINAL,
        "alexeyab": NEWER | OLDER | {"norm": START + "[batchnorm] [avgpool] [softmax]"},
        "hank": {name: NEWER[name] for name in ("routes", "gates")},
    }
    return own[fork] | {"activations": START + _activations(fork) + "[avgpool]"}


@st.composite
def random_network(draw, fork=P):
    """The body of a cfg that `fork` can run, with its width and height."""
    width, height = draw(st.integers(5, 24)), draw(st.integers(5, 24))
    smooth = [n for n in ("linear", "leaky", "relu", "logistic", "tanh") if fork in ACTIVATIONS[n]]
    small, body = st.integers(1, 3), conv(4)

    def runs(candidate):
        text = f"[net] width={width} height={height} channels=3 {candidate}".replace(" ", "\n")
        try:
            net = parse_network(text)
        except BadInput:
            return False
        return not misreadings(net, FORKS[fork]) and not cfg_objections(net, FORKS[fork])

    for _ in range(draw(st.integers(1, 9))):
        window = f"size={draw(st.integers(1, 4))} stride={draw(small)}"
        back, activation = -draw(st.integers(1, 4)), f"activation={draw(st.sampled_from(smooth))}"
        choices = [
            f"[convolutional] filters={2 * draw(small)} {window} padding={draw(small) - 1} "
            f"groups={draw(st.integers(1, 2))} {activation} "
            f"batch_normalize={draw(st.integers(0, 1))}",
            f"[maxpool] {window}",
            f"[maxpool] {window} padding={draw(small) - 1}",
            f"[route] layers=-1,{back}",
            f"[route] layers={back}",
            f"[shortcut] from={back} {activation}",
            "[upsample] stride=2",
            "[dropout]",
        ]
        if runs(candidate := f"{body} {draw(st.sampled_from(choices))}"):
            body = candidate
    ends = [
        f"{head(21)} [yolo] {ANCHORS}",
        f"{head(14)} [yolo] {ANCHORS} mask=2,0",
        f"{head(21)} [region] {ANCHORS} softmax=1",
        "[avgpool] [softmax]",
        "[connected] output=5 activation=linear",
    ]
    body += " " + draw(st.sampled_from(ends))
    assume(runs(body))
    return body, width, height
