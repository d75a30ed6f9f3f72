"""Surgery on any nn.Module, in place. Layers are found by data flow, never by name."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from harness.checkpoint.load import NAME_KEYS, name_list
from harness.errors import BadInput
from harness.formats.params import NORM_TENSORS
from harness.surgery import rules
from harness.surgery.dataflow import (
    Size,
    anchor_counts,
    first_convolutions,
    last_chain,
    trace_somehow,
    weight_key,
)
from harness.tracing import heads
from harness.tracing.model import Model, unwrapped, whole_modules
from harness.tracing.record import Op, Trace, ancestry, trace

M = TypeVar("M", bound=nn.Module)
_COUNTS = ("nc", "no", "num_classes", "n_classes", "classes", "bbox_attrs")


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
    counts = anchor_counts(module, traced, ends, anchors)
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
            for op in last_chain(end):
                _pick(edits, traced, op, rows, bool(count), seed)
        follow = {old: len(plan)} | ({old + 5: len(plan) + 5} if count else {})
        for part, name in ((part, name) for part in module.modules() for name in _COUNTS):
            if type(value := getattr(part, name, None)) is int and value in follow:
                edits.set(part, name, follow[value])
        for part, key in itertools.product(whole_modules(module), NAME_KEYS):
            if len(names := name_list(getattr(part, key, None))) == old:
                edits.set(part, key, _in_form_of(key, rules.plan_names(plan, names)))
        trace(Model(module), traced.image.shape[1:])  # type: ignore[arg-type]
    return model


def _in_form_of(key: str, names: list[str]) -> list[str] | dict[str, int]:
    return {name: number for number, name in enumerate(names)} if key == "class_to_idx" else names


def _pick(edits: _Edits, traced: Trace, op: Op, rows: np.ndarray, quiet: bool, seed: int) -> None:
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
            (*edits.locate(key), NORM_TENSORS.get(arg, neutral))
            for arg, key in stored.items()
            if key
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
    if len(ends) != 1 or last_chain(ends[0])[1:]:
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
