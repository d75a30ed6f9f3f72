"""Surgery on any nn.Module, in place. Layers are found by data flow, never by name."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from harness.errors import BadInput
from harness.surgery import rules
from harness.tracing import heads
from harness.tracing.model import Model, unwrapped
from harness.tracing.record import Op, Trace, Value, ancestry, trace

M = TypeVar("M", bound=nn.Module)
Size = tuple[int, int] | None  # width and height of an input that the model accepts
_SIDES = (224, 256, 299, 416, 128, 64, 32, 28)
_KEEP_CHANNELS = ("pad", "pool", "upsample", "clone", "_to_copy", "mul", "div", "add", "sub")
_COUNTS = ("nc", "no", "num_classes", "n_classes", "classes", "bbox_attrs")


def trace_somehow(model: nn.Module, size: Size) -> Trace:
    """On whichever usual input the model accepts."""
    counts = [part.in_channels for part in model.modules() if isinstance(part, nn.Conv2d)]
    for width, height in [size] if size else [(side, side) for side in _SIDES]:
        for count in list(dict.fromkeys([*counts[:1], 3, *sorted(counts)]))[:4]:
            with suppress(BadInput):
                return trace(Model(model), (count, height, width))
    raise BadInput("The model runs on no usual image size. Pass size=(width, height).")


def weight_key(traced: Trace, op: Op) -> str:
    weight = op.args["weight" if op.name == "convolution" else "mat2"]
    key = traced.keys.get(weight.data_ptr(), "") if isinstance(weight, Tensor) else ""
    if not f".{key}".endswith(".weight"):
        raise BadInput(
            f"{op.place()}: its kernel is computed, not stored. Remove the parametrisation."
        )
    return key


def first_convolutions(traced: Trace) -> list[Op]:
    reached, found = {traced.image.op}, []
    for op in traced.ops:
        if not any(value.op in reached for value in op.inputs):
            continue
        if op.name == "convolution" and op.args["groups"] == 1 and not op.args["transposed"]:
            found.append(op)
            continue
        per_channel = any(isinstance(arg, Tensor) and arg.numel() > 1 for arg in op.args.values())
        if per_channel or len(op.inputs) > 1 or not any(word in op.name for word in _KEEP_CHANNELS):
            raise BadInput(
                f"{op.place()}: {op.name} treats the image's channels one by one before the first "
                "convolution. Move it out of the model first."
            )
        reached.add(op)
    return found


class _Edits:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.undo: list[tuple[Any, str, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.undo.append((owner, name, old := getattr(owner, name)))
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(np.ascontiguousarray(value)).to(old)
            value = (
                nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value
            )
        setattr(owner, name, value)

    def locate(self, key: str) -> tuple[Any, str]:
        path, _, name = key.rpartition(".")
        return self.model.get_submodule(path), name


@contextmanager
def _editing(model: nn.Module) -> Iterator[_Edits]:
    """A change that fails leaves the model as it was."""
    edits = _Edits(model)
    try:
        yield edits
    except BaseException:
        for owner, name, old in reversed(edits.undo):
            setattr(owner, name, old)
        raise


def to_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().to(torch.promote_types(tensor.dtype, torch.float32)).numpy()


def set_input_channels(
    model: M,
    channels: int | None = None,
    *,
    fill: str = "zeros",
    order: Sequence[int] | None = None,
    seed: int = 0,
    size: Size = None,
) -> M:
    """Take `channels` inputs. `order` first selects or reorders the old ones: (2, 1, 0) is BGR."""
    module = unwrapped(model)
    traced = trace_somehow(module, size)
    with _editing(module) as edits:
        for key in dict.fromkeys(weight_key(traced, op) for op in first_convolutions(traced)):
            conv, _ = edits.locate(key)
            edits.set(
                conv,
                "weight",
                rules.refit_kernel(to_array(conv.weight), channels, fill, order, seed),
            )
            edits.set(conv, "in_channels", channels := conv.weight.shape[1])
        trace(Model(module), (channels or 0, *traced.image.shape[2:]))  # type: ignore[arg-type]
    return model


def _chain(end: Value) -> list[Op]:
    """A last layer's operations, from its kernel to the raw output."""
    ops = [end.op]
    while ops[0].name not in heads.KERNELS:
        ops.insert(0, ops[0].inputs[0].op)
    return ops


def set_classes(
    model: M,
    classes: int | None = None,
    *,
    keep: Sequence[int] | None = None,
    anchors: int | None = None,
    seed: int = 0,
    size: Size = None,
) -> M:
    """Give a classifier or a YOLO `classes` outputs, starting with the old ones in `keep`.

    `anchors` is the number in each head, for a detector that does not reveal it.
    """
    module = unwrapped(model)
    traced = trace_somehow(module, size)
    ends = heads.raw_heads(traced)
    counts = _anchor_counts(module, traced, ends, anchors)
    with _editing(module) as edits:
        for end, count in zip(ends, counts, strict=True):
            fixed, width = 5 * bool(count), end.shape[1]
            old, rest = divmod(width - fixed * count, count or 1)
            if rest or old < 1:
                raise BadInput(
                    f"{end.op.place()}: {width} channels are not {count} × (5 + classes)."
                )
            plan = rules.plan_classes(old, classes, keep, bool(count))
            rows = rules.head_rows(plan, old, count or 1, fixed)
            for op in _chain(end):
                _pick(edits, traced, op, rows, bool(count), seed)
        follow = {old: len(plan)} | ({old + 5: len(plan) + 5} if count else {})
        for part, name in ((part, name) for part in module.modules() for name in _COUNTS):
            if type(value := getattr(part, name, None)) is int and value in follow:
                edits.set(part, name, follow[value])
        if isinstance(names := getattr(module, "names", None), list | dict) and len(names) == old:
            edits.set(
                module, "names", [names[i] if i >= 0 else f"class {n}" for n, i in enumerate(plan)]
            )
        trace(Model(module), traced.image.shape[1:])  # type: ignore[arg-type]
    return model


def _anchor_counts(
    module: nn.Module, traced: Trace, ends: list[Value], given: int | None
) -> list[int]:
    """For each last layer; 0 for a classifier's."""
    if given and ends:
        return [given] * len(ends)
    if ends and all(len(y.shape) == 2 or y.shape[2:] == (1, 1) for y in traced.outputs):
        return [0] * len(ends)
    if entries := next((y.shape[-1] for y in traced.outputs if len(y.shape) in (3, 5)), 0):
        if all(end.shape[1] % entries == 0 for end in ends):
            return [end.shape[1] // entries for end in ends]
    if declared := heads.declared_anchors(module, len(ends)):
        return [len(table) for table in declared]
    raise BadInput(
        "The model is no classifier. For a YOLO, pass anchors=, the number in each head."
    )


def _pick(edits: _Edits, traced: Trace, op: Op, rows: np.ndarray, quiet: bool, seed: int) -> None:
    roles = {"weight": "gamma", "bias": "beta", "running_mean": "mean", "running_var": "variance"}
    if op.name in heads.KERNELS:
        owner, _ = edits.locate(weight_key(traced, op))
        if op.args.get("groups", 1) > 1:
            raise BadInput(f"{op.place()}: a grouped last layer cannot change its classes.")
        edits.set(owner, "out_channels" if op.name == "convolution" else "out_features", len(rows))
        found = [(owner, "weight", "kernel")] + [(owner, "bias", "bias")] * (owner.bias is not None)
    else:  # a batch norm or an implicit layer, which must leave a new class's logit alone
        stored = {
            k: traced.keys.get(t.data_ptr())
            for k, t in op.args.items()
            if isinstance(t, Tensor) and t.numel() > 1
        }
        neutral = "gamma" if op.name == "mul" else "mean"
        found = [
            (*edits.locate(key), roles.get(arg, neutral)) for arg, key in stored.items() if key
        ]
    for owner, name, role in found:
        array = to_array(getattr(owner, name))
        axis = 0 if role == "kernel" else int(np.argmax(array.shape))
        picked = rules.pick_rows(role, np.moveaxis(array, axis, 0), rows, quiet, seed)
        edits.set(owner, name, np.moveaxis(picked, 0, axis))
        if hasattr(owner, "num_features"):
            edits.set(owner, "num_features", len(rows))


def drop_classifier(model: M, *, size: Size = None) -> M:
    """Replace the last layer with the identity, so that the model returns its features."""
    module = unwrapped(model)
    traced = trace_somehow(module, size)
    ends = heads.raw_heads(traced)
    if len(ends) != 1 or _chain(ends[0])[1:]:
        raise BadInput(
            f"Expected a classifier that ends in one plain layer, found {len(ends)} ends."
        )
    with _editing(module) as edits:
        edits.set(
            *edits.locate(weight_key(traced, ends[0].op).removesuffix(".weight")), nn.Identity()
        )
        trace(Model(module), traced.image.shape[1:])  # type: ignore[arg-type]
    return model


def make_pool_adaptive(model: M, *, size: Size = None) -> M:
    """Make the last pool give its present output size for any input, so that other sizes work."""
    module = unwrapped(model)
    traced = trace_somehow(module, size)
    values = sorted(ancestry(traced.outputs), key=lambda value: value.op.number)
    last = next((v for v in reversed(values) if "pool" in v.op.name or v.op.name == "mean"), None)
    if last and (last.op.name == "mean" or "adaptive" in last.op.name):
        return model
    pool = module.get_submodule(last.op.module) if last else None
    uses = sum(op.module == last.op.module for op in traced.ops) if last else 0
    if not last or not isinstance(pool, nn.AvgPool2d | nn.MaxPool2d) or uses > 1:
        raise BadInput("Expected the last pool to be a module of its own. Edit forward instead.")
    shape = last.shape[2], last.shape[3]
    with _editing(module) as edits:
        if shape == (1, 1):
            new: nn.Module = (
                nn.AdaptiveAvgPool2d(1)
                if isinstance(pool, nn.AvgPool2d)
                else nn.AdaptiveMaxPool2d(1)
            )
        else:  # its windows are not adaptive ones, so keep them
            new = nn.Sequential(pool, nn.AdaptiveAvgPool2d(shape))
        edits.set(*edits.locate(last.op.module), new)
    return model
