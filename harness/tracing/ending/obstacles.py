"""Why a model cannot be exported, in its user's terms, and the nearest model that can be."""

from collections.abc import Callable
from dataclasses import dataclass

from harness.errors import BadInput
from harness.formats.kinds import ACTIVATIONS
from harness.tracing.heads.grids import raw_heads
from harness.tracing.lowering.graph import LARGEST_KERNEL, Node
from harness.tracing.lowering.upsampling import LARGEST_BILINEAR_FACTOR
from harness.tracing.recording.record import Op, Trace, Value, ancestry

_REPLACE = "Replace the operation and fine-tune, or export the part before it."
_NEAREST_YOLO = (
    "YOLOv10, YOLO11 and later and RT-DETR all have it. The nearest model that works is YOLOv8, "
    "or YOLOv9: train one of the same size on your data."
)
# For each of ATen's matrix products, the names of the two arguments that are multiplied.
_MATRIX_FACTORS = {
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}


@dataclass(frozen=True)
class _Obstacle:
    """A kind of operation that darknet lacks, with the words and the advice for a refusal."""

    matches: Callable[[Op], bool]
    what: str
    fix: str


def _named(*names: str) -> Callable[[Op], bool]:
    """Return a test for operations with any of these names."""
    return lambda op: op.name in names


def _is_attention(op: Op) -> bool:
    """Whether it is torch's fused attention, or multiplies two matrices that the image affects."""
    if "attention" in op.name or op.name == "_transformer_encoder_layer_fwd":
        return True
    factors = _MATRIX_FACTORS.get(op.name)
    return bool(factors and all(isinstance(op.args[name], Value) for name in factors))


_ATTENTION = _Obstacle(
    _is_attention,
    "attention, which multiplies two maps as matrices",
    "The nearest models that work are convolutional: ResNet, RegNet or EfficientNet to classify, "
    "and YOLOv8 to detect.",
)
# Operations that darknet cannot compute in any form. The first that a model has is the one to name:
# a transformer has LayerNorm too, and ConvNeXt has GELU.
_ARCHITECTURES = (
    _ATTENTION,
    _Obstacle(
        _named("native_layer_norm"),
        "LayerNorm, which measures each image's own statistics",
        "ConvNeXt and its kin have it. The nearest models that work have batch norm: RegNet, "
        "EfficientNetV2 or ResNet.",
    ),
    _Obstacle(
        _named("native_group_norm"),
        "GroupNorm, which measures each image's own statistics",
        "The nearest model that works is the same one with BatchNorm2d, once fine-tuned.",
    ),
    _Obstacle(
        _named("deform_conv2d", "grid_sampler_2d", "roi_align", "roi_pool"),
        "sampling at places that the image decides, as in deformable layers and R-CNNs",
        "The nearest models that work have plain convolutions and one stage, such as YOLOv8.",
    ),
)
# Operations that can be exported in some forms. They are named only once lowering has failed.
_UNSUPPORTED_FORMS = (
    _Obstacle(
        _named("gelu"),
        "exact GELU",
        'It has nn.GELU(approximate="tanh"), which is within 0.0005 of it. Use that in the model.',
    ),
    _Obstacle(
        _named("upsample_bilinear2d"),
        "bilinear upsampling with align_corners=True, or by other than a whole factor up to "
        f"{LARGEST_BILINEAR_FACTOR}",
        "Use align_corners=False and a --size whose sides are multiples of 32. If it is the "
        "model's last step, return the map before it and resize that on the host.",
    ),
    _Obstacle(
        _named("reflection_pad2d", "replication_pad2d"),
        "reflection or replication padding, except by one cell before a convolution",
        "Pad with zeros and fine-tune.",
    ),
    _Obstacle(
        _named("_softmax"),
        "a softmax for each cell or channel, except between two values",
        "If it is the model's last step, return the scores before it. In ResNeSt and SK-Net, a "
        "radix of 2 works.",
    ),
    _Obstacle(
        _named("_log_softmax"),
        "LogSoftmax",
        "If it is the model's last step, return the logits before it, which needs no training. "
        "With --softmax, darknet then gives the probabilities, whose logarithms the model gave.",
    ),
    _Obstacle(
        lambda op: op.name == "native_batch_norm" and op.args["training"],
        "InstanceNorm, or a batch norm without running statistics",
        "Use BatchNorm2d with running statistics, and fine-tune.",
    ),
)


def require_convolutional(trace: Trace) -> None:
    """Refuse a model for what it is built from, before its heads can give a lesser reason."""
    head_inputs = [operand for head in raw_heads(trace) for operand in head.op.inputs]
    ops = sorted({value.op for value in ancestry(head_inputs)}, key=lambda op: op.number)
    for obstacle in _ARCHITECTURES:
        for op in ops:
            if obstacle.matches(op):
                raise _refusal(op, obstacle.what, _fix(obstacle, op))


def require_known(node: Node) -> None:
    """Refuse a node that no layer computes."""
    if node.kind == "foreign":
        op = node.origin
        what = node.options["what"]
    elif node.activation not in ACTIVATIONS:
        op = node.activator or node.origin
        what = node.activation
    else:
        return
    fix = node.options.get("fix", _REPLACE)
    if needs := node.options.get("needs"):
        raise BadInput(
            f"{op.place()}: darknet would need {needs} for {what}, and the limit is "
            f"{LARGEST_KERNEL:,}. {fix}"
        )
    for obstacle in (*_ARCHITECTURES, *_UNSUPPORTED_FORMS):
        if obstacle.matches(op):
            raise _refusal(op, obstacle.what, _fix(obstacle, op))
    raise _refusal(op, what, fix)


def _fix(obstacle: _Obstacle, op: Op) -> str:
    """Return the obstacle's advice. For attention in an ultralytics model, it names older YOLOs."""
    is_a_new_yolo = obstacle is _ATTENTION and "ultralytics" in op.source
    return _NEAREST_YOLO if is_a_new_yolo else obstacle.fix


def _refusal(op: Op, what: str, fix: str) -> BadInput:
    return BadInput(
        f"{op.place()}: darknet has no exact equivalent of {what}, so no target can take this "
        f"model. {fix}"
    )
