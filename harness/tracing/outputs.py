"""Where to cut a model that gets no [yolo] sections."""

from harness.formats.network import Network
from harness.tracing import idioms, movement
from harness.tracing.heads import raw_heads
from harness.tracing.record import Trace, Value, ancestry

# The comment above [net] in a cfg that stops short of the model's end, as its user asked.
RAW_TITLE = "These are the model's raw outputs. Your own code has to decode them."


def is_raw(net: Network) -> bool:
    return RAW_TITLE in net.text


def final_outputs(trace: Trace) -> list[Value]:
    """What the model returns, without what it goes on to use, such as a softmax's logits."""
    roots = [movement.root(value) for value in trace.outputs]
    used = set(ancestry([source for root in roots for source in root.op.inputs]))
    return [value for value in dict.fromkeys(trace.outputs) if movement.root(value) not in used]


def raw_outputs(trace: Trace) -> list[Value]:
    """The last convolutions. One that is returned after an activation keeps that."""
    activated = {}
    for value in trace.outputs:
        op = idioms.simplified(value.op)
        if len(op.inputs) == 1 and idioms.activation(op):
            activated[op.inputs[0]] = value
    heads = sorted(raw_heads(trace), key=lambda head: head.op.number)
    return [activated.get(head, head) for head in heads]
