"""What a model says about its own channels and classes, kept true after surgery."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from harness.checkpoint.load import NAME_KEYS, in_form_of, name_list
from harness.errors import BadInput
from harness.formats.head_layout import BOX_ENTRIES, FIRST_CLASS
from harness.reference.module import Darknet
from harness.reference.read_back import matching_network
from harness.surgery import rules
from harness.tracing.recording.model import whole_modules

_CLASS_COUNTS = ("nc", "num_classes", "n_classes", "classes", "num_columns")  # the last is SSD's
_ENTRY_COUNTS = ("no", "bbox_attrs")  # the box's entries and the classes together
_CHANNEL_COUNTS = ("in_chans", "in_channels", "n_channels", "num_channels", "input_channels")
_TIMM_SETTINGS = ("pretrained_cfg", "default_cfg")
_NORMALISATION = ("image_mean", "image_std")  # of a torchvision detector
# All that is reported as changed. A convolution's `in_channels` shows in its kernel's shape.
ATTRIBUTES = tuple(
    dict.fromkeys(
        (
            *_CLASS_COUNTS,
            *_ENTRY_COUNTS,
            *(name for name in _CHANNEL_COUNTS if name != "in_channels"),
            *NAME_KEYS,
            *_NORMALISATION,
            "pretrained_cfg",
            "yaml",
            "criterion",
        )
    )
)

# From a mean or a deviation for each old channel, to one for each new channel.
AdaptStatistic = Callable[[Sequence[float]], list[float]]


def is_timm(part: nn.Module) -> bool:
    return hasattr(part, "reset_classifier") and hasattr(part, "get_classifier")


def _holders_of(module: nn.Module, paths: Sequence[str]) -> list[nn.Module]:
    """The modules that hold any of these layers."""
    return [
        part
        for name, part in module.named_modules()
        if not name or any(path.startswith(f"{name}.") for path in paths)
    ]


def _update_counts(part: nn.Module, names: Sequence[str], old: int, new: int) -> None:
    """Set each of these attributes to `new`, if it is `old` now."""
    for name in names:
        value = vars(part).get(name)
        if type(value) is int and value == old:
            setattr(part, name, new)


def _update_settings(part: nn.Module, name: str, changes: dict[str, Any]) -> None:
    """Change those keys that a dict of settings has, in a copy: other models may share it."""
    settings = vars(part).get(name)
    if isinstance(settings, dict):
        setattr(part, name, {key: changes.get(key, value) for key, value in settings.items()})


def update_classes(module: nn.Module, paths: Sequence[str], old: int, plan: list[int]) -> None:
    """Update the model's counts and names of classes, after the heads at `paths` have changed.

    `old` is the former number of classes, which is 0 for a backbone.
    """
    count = len(plan)
    holders = _holders_of(module, paths)
    for part in module.modules():
        # A backbone inside the model has a count of its own.
        if part in holders or (old and not is_timm(part)):
            _update_counts(part, _CLASS_COUNTS, old, count)
            bins = vars(part).get("reg_max")  # for each of a box's four sides, from YOLOv8 on
            box_entries = BOX_ENTRIES * bins if isinstance(bins, int) else FIRST_CLASS
            _update_counts(part, _ENTRY_COUNTS, old + box_entries, count + box_entries)
    for part in dict.fromkeys([*holders, *whole_modules(module)]):
        _update_names(part, old, plan)
    for part in holders:
        if is_timm(part):
            _update_timm_classes(part, old, plan)
        _update_settings(part, "yaml", {"nc": count})
        if hasattr(part, "init_criterion") and hasattr(part, "criterion"):
            delattr(part, "criterion")  # ultralytics builds its loss again, for the new count
    _update_cfgs(module)


def _update_names(part: nn.Module, old: int, plan: list[int]) -> None:
    """Update each list or dict with a name for every old class. A dict keeps its direction."""
    for key in NAME_KEYS:
        value = vars(part).get(key)
        if not isinstance(value, list | tuple | dict) or len(value) != old:
            continue
        if len(names := name_list(value)) != old:
            continue
        setattr(part, key, in_form_of(value, rules.plan_names(plan, names)))


def _update_timm_classes(part: nn.Module, old: int, plan: list[int]) -> None:
    """Update the count and the labels in a timm model's attribute and settings."""
    vars(part)["num_classes"] = len(plan)  # even if it was stale
    labels = name_list(vars(part).get("pretrained_cfg", {}).get("label_names"))
    changes = {
        "num_classes": len(plan),
        "label_names": rules.plan_names(plan, labels if len(labels) == old else ()),
        "label_descriptions": None,
        "label_offset": 0,
    }
    for name in _TIMM_SETTINGS:
        _update_settings(part, name, changes)


def update_channels(
    module: nn.Module, paths: Sequence[str], old: int, count: int, adapt: AdaptStatistic
) -> None:
    """Update the model's channel counts and normalisation, after its first layers have changed."""
    for part in _holders_of(module, paths):
        _update_counts(part, _CHANNEL_COUNTS, old, count)
        _update_settings(part, "yaml", {"channels": count, "ch": count})
        for name in _TIMM_SETTINGS:
            _update_settings(
                part, name, _timm_input_changes(vars(part).get(name), count, old, adapt)
            )
    for part in module.modules():
        for name in _NORMALISATION:
            values = vars(part).get(name)
            if isinstance(values, list | tuple) and len(values) == old:
                setattr(part, name, adapt(values))
    _update_cfgs(module)


def _timm_input_changes(
    settings: Any, count: int, old: int, adapt: AdaptStatistic
) -> dict[str, Any]:
    """Return the input sizes, means and deviations that timm's settings should now have."""
    if not isinstance(settings, dict):
        return {}
    changes: dict[str, Any] = {}
    for key in ("input_size", "test_input_size", "min_input_size"):
        if settings.get(key):
            changes[key] = (count, *settings[key][1:])
    for key in ("mean", "std"):
        if len(settings.get(key) or ()) == old:
            changes[key] = tuple(adapt(settings[key]))
    return changes


def _update_cfgs(module: nn.Module) -> None:
    """Give each part that came from `load` a cfg that describes its layers as they are now."""
    for part in module.modules():
        if isinstance(part, Darknet):
            with suppress(BadInput):  # it has outgrown its cfg, which `save` will say
                part.net = matching_network(part)
