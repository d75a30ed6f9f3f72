"""Where to cut a model that gets no [yolo] sections."""

from harness.formats.network import Network
from harness.tracing.heads.grids import raw_heads
from harness.tracing.lowering import idioms, movement
from harness.tracing.recording.record import Trace, Value

# The comment above [net] in a cfg that stops short of the model's end, as its user asked.
RAW_TITLE = "These are the model's raw outputs. Your own code has to decode them."


def is_raw(net: Network) -> bool:
    return RAW_TITLE in net.text


def final_outputs(trace: Trace) -> list[Value]:
    """What the model returns, without the logits of a softmax that it returns too."""
    roots = [movement.root(value) for value in trace.outputs]
    logits = {movement.root(root.op.inputs[0]) for root in roots if root.op.name == "_softmax"}
    return [value for value in dict.fromkeys(trace.outputs) if movement.root(value) not in logits]


def raw_outputs(trace: Trace) -> list[Value]:
    """The last convolutions. One that is returned after an activation keeps that."""
    activated = {}
    for value in trace.outputs:
        op = idioms.simplified(value.op)
        if len(op.inputs) == 1 and idioms.activation(op):
            activated[op.inputs[0]] = value
    heads = sorted(raw_heads(trace), key=lambda head: head.op.number)
    return [activated.get(head, head) for head in heads]
