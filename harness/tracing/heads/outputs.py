"""Where to cut a model that gets no [yolo] sections."""

from harness.formats.network import Network
from harness.tracing.heads.grids import raw_heads
from harness.tracing.lowering import idioms, movement
from harness.tracing.recording.record import Trace, Value

# The comment above [net] in a cfg that stops short of the model's end, as its user asked.
RAW_TITLE = "These are the model's raw outputs. Your own code has to decode them."


def is_raw(net: Network) -> bool:
    """Whether `export --raw` wrote this cfg."""
    return RAW_TITLE in net.text


def final_outputs(trace: Trace) -> list[Value]:
    """Return the model's outputs, without the logits of a softmax that it returns too."""
    roots = [movement.root(value) for value in trace.outputs]
    softmaxes = [root.op for root in roots if root.op.name == "_softmax"]
    logits = {movement.root(softmax.inputs[0]) for softmax in softmaxes}
    return [value for value in dict.fromkeys(trace.outputs) if movement.root(value) not in logits]


def raw_outputs(trace: Trace) -> list[Value]:
    """Return the last convolutions, each with its activation if the model returns it after one."""
    activated = {}
    for value in trace.outputs:
        op = idioms.simplified(value.op)
        if len(op.inputs) == 1 and idioms.activation(op):
            activated[op.inputs[0]] = value
    heads = sorted(raw_heads(trace), key=lambda head: head.op.number)
    return [activated.get(head, head) for head in heads]
