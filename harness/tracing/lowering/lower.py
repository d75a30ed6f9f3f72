"""Turn traced operations into nodes, with one handler for each kind of operation.

An operation that darknet lacks becomes a "foreign" node, for the caller to report.

To support another operation:

1. Find its name and its arguments: `export` names it in its refusal, and
   `torch.ops.aten.NAME.default` has the schema. `op.args` holds the arguments under those names.
2. Write a handler in `handlers/`. `layout.pad` is a short one to copy. It gets the nodes of its
   inputs from the `Context`, and builds its own with the functions of `graph.py`.
3. List it in `_HANDLERS`.

Two kinds need no handler. An activation goes into `idioms.activation`, and an operation that only
moves values goes into the tables of `movement.py`.
"""

import functools
from collections import Counter
from collections.abc import Callable

from harness.errors import BadInput
from harness.tracing.lowering import graph, idioms, movement
from harness.tracing.lowering.graph import Node
from harness.tracing.lowering.handlers import elementwise, kernels, layout, reductions
from harness.tracing.lowering.handlers.context import Context, as_shape
from harness.tracing.recording.record import Op, Trace, Value, ancestry

# Takes an operation and its result, and returns the node that computes that result. It returns
# None where darknet cannot compute this use of the operation.
Handler = Callable[[Context, Op, Value], Node | None]

# By ATen's name. Any other operation is tried as an activation.
_HANDLERS: dict[str, Handler] = {
    "convolution": kernels.convolution,
    "addmm": kernels.linear,
    "mm": kernels.linear,
    "native_batch_norm": kernels.batch_norm,
    "_native_batch_norm_legit_no_training": kernels.batch_norm,
    "add": elementwise.arithmetic,
    "sub": elementwise.arithmetic,
    "rsub": elementwise.arithmetic,
    "mul": elementwise.arithmetic,
    "div": elementwise.arithmetic,
    "neg": elementwise.arithmetic,
    "constant_pad_nd": layout.pad,
    "cat": layout.concatenate,
    "stack": layout.stack,
    "max_pool2d_with_indices": layout.pool,
    "adaptive_max_pool2d": layout.pool,
    "avg_pool2d": layout.pool,
    "_adaptive_avg_pool2d": layout.pool,
    "upsample_nearest2d": layout.nearest,
    "_upsample_nearest_exact2d": layout.nearest,
    "upsample_bilinear2d": layout.bilinear,
    "mean": reductions.mean_or_sum,
    "sum": reductions.mean_or_sum,
    "max": reductions.maximum,
    "amax": reductions.maximum,
    "_softmax": reductions.softmax,
}
# What `tensor.item()`, `if tensor:` and `torch.equal` dispatch to.
_READS_INTO_PYTHON = ("_local_scalar_dense", "is_nonzero", "equal")


def lower(trace: Trace, ends: list[Value], literal: bool = False) -> list[Node]:
    """Return the nodes for `ends`, from which all others can be reached.

    With `literal`, each step of the model stays one layer, as a cfg may have it. So a shuffle or
    a spatial gate is one layer, and bilinear upsampling is foreign. Without it, each of these is
    several layers, which cost less or which more forks run.
    """
    simplified = functools.cache(idioms.simplified)
    values = sorted(ancestry(ends, simplified), key=_running_order)
    _require_one_path(trace.ops[: values[-1].op.number])
    # A value that is only moved gets its node when a handler asks for it.
    computed = [
        value for value in values if value is not trace.image and not movement.moves(value.op)
    ]
    operands = [operand for value in computed for operand in simplified(value.op).inputs]
    reader_counts = Counter(movement.root(value) for value in operands + ends)

    context = Context(trace, literal)
    for value in computed:
        node = _lowered(context, simplified(value.op), value)
        context.add(value, node, is_shared=reader_counts[value] > 1)
    return [context.node(end) for end in ends]


def _running_order(value: Value) -> tuple[int, bool]:
    """A write into a slice bears the number of the operation that made it, and comes after it."""
    is_slice_write = value.op.function is None
    return value.op.number, is_slice_write


def _require_one_path(ops: list[Op]) -> None:
    """Refuse a model that could run other operations on another image."""
    for op in ops:
        if op.name in _READS_INTO_PYTHON:
            raise BadInput(
                f"{op.place()}: the model reads a value out of a tensor here, so its path may "
                "depend on the image. No darknet can do that. Remove the test from forward."
            )


def _lowered(context: Context, op: Op, result: Value) -> Node:
    if result.slot == 0:  # no layer gives a later result, such as a max pool's indices
        handler = _HANDLERS.get(op.name, elementwise.activation)
        if node := handler(context, op, result):
            return node
    return _unsupported(context, op, result)


def _unsupported(context: Context, op: Op, result: Value) -> Node:
    """Return a node that is marked with an operation which darknet lacks.

    If that may be an activation, it becomes the activation of the layer before it. A cfg can then
    be told at which layer it differs.
    """
    input_nodes = [context.node(operand) for operand in op.inputs]
    keeps_shape = [operand.shape for operand in op.inputs] == [result.shape]
    may_be_activation = keeps_shape and "pool" not in op.name and op.name != "convolution"
    previous = context.extendable(op.inputs[0]) if may_be_activation else None
    if previous and previous.params:
        previous.options["activation"] = f"torch's {op.name}"
        previous.activator = op
        return previous
    what = "transposed convolution" if op.args.get("transposed") else op.name
    return graph.foreign(input_nodes, as_shape(result.shape), op, what)
