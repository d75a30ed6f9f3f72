"""Traced operations as nodes. What darknet lacks is kept and marked, for the caller to report."""

import functools
from collections import Counter
from collections.abc import Callable

from harness.errors import BadInput
from harness.tracing.lowering import graph, idioms, movement
from harness.tracing.lowering.graph import Node
from harness.tracing.lowering.handlers import elementwise, kernels, layout, reductions
from harness.tracing.lowering.handlers.lowering import Lowering, as_shape
from harness.tracing.recording.record import Op, Trace, Value, ancestry

# Each gives None where darknet cannot compute this use of the operation.
_HANDLERS: dict[str, Callable[[Lowering, Op, Value], Node | None]] = {
    "convolution": kernels.convolution,
    "addmm": kernels.linear,
    "mm": kernels.linear,
    "native_batch_norm": kernels.batch_norm,
    "_native_batch_norm_legit_no_training": kernels.batch_norm,
    **dict.fromkeys(("add", "sub", "rsub", "mul", "div", "neg"), elementwise.arithmetic),
    "constant_pad_nd": layout.pad,
    "cat": layout.concatenate,
    "stack": layout.stack,
    **dict.fromkeys(("max_pool2d_with_indices", "adaptive_max_pool2d"), layout.pool),
    **dict.fromkeys(("avg_pool2d", "_adaptive_avg_pool2d"), layout.pool),
    **dict.fromkeys(("upsample_nearest2d", "_upsample_nearest_exact2d"), layout.nearest),
    "upsample_bilinear2d": layout.bilinear,
    **dict.fromkeys(("mean", "sum"), reductions.mean_or_sum),
    **dict.fromkeys(("max", "amax"), reductions.maximum),
    "_softmax": reductions.softmax,
}


def lower(trace: Trace, ends: list[Value], literal: bool = False) -> list[Node]:
    """The nodes for `ends`, from which all others can be reached.

    With `literal`, a shuffle or a spatial gate is one layer, as a cfg may have it. Otherwise it is
    several layers that cost less or that more forks run.
    """
    read = functools.cache(idioms.simplified)
    # A write into a slice bears the number of the operation that made it, and comes after it.
    values = sorted(ancestry(ends, read), key=lambda v: (v.op.number, v.op.function is None))
    _require_one_path(trace.ops[: values[-1].op.number])
    steps = [(read(v.op), v) for v in values if not movement.moves(v.op) and v is not trace.image]
    reads = [source for op, _ in steps for source in op.inputs] + ends
    readers = Counter(map(movement.root, reads))
    lowering = Lowering(trace, literal)
    for op, value in steps:
        handler = _HANDLERS.get(op.name, elementwise.activation) if value.slot == 0 else None
        node = (handler and handler(lowering, op, value)) or _foreign(lowering, op, value)
        lowering.nodes[value] = node
        if readers[value] > 1:
            lowering.shared.add(node)
        if node.kind != "image":
            node.tap = value
    return [lowering.node(end) for end in ends]


def _require_one_path(ops: list[Op]) -> None:
    for op in ops:
        if op.name in ("_local_scalar_dense", "is_nonzero", "equal"):
            raise BadInput(
                f"{op.place()}: the model reads a value out of a tensor here, so its path may "
                "depend on the image. No darknet can do that. Remove the test from forward."
            )


def _foreign(low: Lowering, op: Op, value: Value) -> Node:
    sources = [low.node(source) for source in op.inputs]
    keeps_shape = [source.shape for source in op.inputs] == [value.shape]
    may_activate = keeps_shape and "pool" not in op.name and op.name != "convolution"
    if may_activate and (node := low.open(op.inputs[0])) and node.params:
        # In an activation's place, so that a cfg can be told at which layer it differs.
        node.options["activation"] = f"torch's {op.name}"
        node.activator = op
        return node
    what = "transposed convolution" if op.args.get("transposed") else op.name
    return graph.foreign(sources, as_shape(value.shape), op, what)
