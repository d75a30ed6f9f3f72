"""hank-ai's parser, which stops at whatever it does not use. Mirrors darknet_cfg.cpp."""

import re
from collections.abc import Iterator
from typing import Any

from harness.forks.dialect import (
    Dialect,
    Entry,
    Header,
    Objection,
    Reading,
    Repeats,
    leading_float,
    leading_number,
)
from harness.forks.dialects import rules
from harness.formats.kinds import matters
from harness.formats.options import nearest

_BLANKS = " \t\r"
_LARGEST = 3e38  # just below the largest float32
_NUMBER = re.compile(r"-?\.?[0-9][-.0-9]*")  # no exponent and no plus sign

_POOL = "stride stride_x stride_y size padding"
_EVERY_LAYER = """clip onlyforward dont_update burnin_update stopbackward train_only_bn dontload
    dontloadscales learning_rate"""
# The keys that it reads, by kind of section.
_KEYS = {
    "net": """max_batches batch learning_rate learning_rate_min sgdr_cycle sgdr_mult momentum decay
        subdivisions time_steps track augment_speed sequential_subdivisions try_fix_nan
        weights_reject_freq equidistant_point badlabels_rejection_percentage
        num_sigmas_reject_badlabels ema_alpha use_cuda_graph loss_scale dynamic_minibatch
        optimized_memory workspace_size_limit_MB adam height width channels inputs flip blur
        gaussian_noise mixup cutmix mosaic letter_box mosaic_bound contrastive contrastive_jit_flip
        contrastive_color label_smooth_eps resize_step attention adversarial_lr max_chart_loss
        angle aspect saturation exposure hue power policy burn_in show_receptive_field""",
    "convolutional": """filters groups size stride stride_x stride_y dilation antialiasing pad
        padding activation assisted_excitation share_index batch_normalize cbn binary xnor
        bin_output sway rotate stretch stretch_sway flipped dot angle grad_centr reverse coordconv
        stream wait_stream""",
    "connected": "output activation batch_normalize",
    "maxpool": f"{_POOL} maxpool_depth out_channels antialiasing maxpool_zero_nonmax",
    "local_avgpool": _POOL,
    "avgpool": "",
    "route": "layers groups group_id stream wait_stream",
    "shortcut": "from activation weights_type weights_normalization",
    "scale_channels": "from scale_wh activation",
    "sam": "from activation",
    "upsample": "stride scale",
    "reorg3d": "stride reverse",
    "dropout": "dropblock probability dropblock_size_rel dropblock_size_abs",
    "softmax": "groups temperature tree spatial noloss",
    "cost": "type scale ratio",
    "yolo": """classes num max mask max_delta counters_per_class label_smooth_eps scale_x_y
        objectness_smooth new_coords iou_normalizer obj_normalizer cls_normalizer delta_normalizer
        iou_loss iou_thresh_kind beta_nms nms_kind jitter resize focal_loss ignore_thresh
        truth_thresh iou_thresh random track_history_size sim_thresh dets_for_track dets_for_show
        track_ciou_norm embedding_layer map anchors""",
}
# More keys of [net], by its policy.
_POLICIES = {
    "constant": "",
    "random": "",
    "poly": "",
    "step": "step scale",
    "steps": "steps scales seq_scales",
    "sgdr": "steps scales seq_scales",
    "exp": "gamma",
    "sigmoid": "gamma step",
}
_LOSSES = ("iou", "giou", "mse", "diou", "ciou")
# It takes any key that is in none of the next three tables for a single number.
_CHOICES = {
    "policy": tuple(_POLICIES),
    "iou_loss": _LOSSES,
    "iou_thresh_kind": _LOSSES,
    "type": ("sse", "masked", "smooth", "l1", "seg", "wgan"),
}
_WORDS = {"activation", "weights_type", "weights_normalization", "nms_kind", "tree", "map"}
_LISTS = {
    "layers",
    "from",
    "mask",
    "anchors",
    "steps",
    "scales",
    "seq_scales",
    "counters_per_class",
}


def _read_line(line: str, number: int) -> Header | Entry | None:
    """Only # starts a comment. A line that is neither a header nor an entry is skipped."""
    line = line.strip(_BLANKS)
    if header := re.match(r"\[(.+)\]", line):
        return Header(header[1])
    if entry := re.match(r"([^#= \t]+)[ \t]*=([^#]+)", line):
        return Entry(entry[1], entry[2].strip(_BLANKS), number)
    return None


def _read_number(text: str, kind: type) -> int | float | None:
    return leading_number(text, kind) if _NUMBER.fullmatch(text) else None


def _read_list(text: str, kind: type) -> tuple[Any, ...]:
    """Read a list of numbers. Whatever cannot be part of a number separates two."""
    runs = re.findall("[-0-9]+" if kind is int else "[-.0-9]+", text)
    numbers = []
    for run in runs:
        if not _NUMBER.fullmatch(run):
            break
        numbers.append(leading_number(run, kind))
    return tuple(numbers)


def _known_keys(reading: Reading) -> list[str]:
    """Return the keys that it reads in this section."""
    if reading.layer:
        return f"{_KEYS[reading.kind]} {_EVERY_LAYER}".split()
    for_policy = _POLICIES.get(reading.text("policy"), "")
    for_adam = "B1 B2 eps" if reading.integer("adam", 0) else ""
    return f"{_KEYS['net']} {for_policy} {for_adam}".split()


def _every_key_is_used(reading: Reading) -> Iterator[Objection]:
    """Object to each key that it does not read here, and to each value that it cannot parse."""
    known = _known_keys(reading)
    policy = reading.text("policy") or "constant"
    if reading.kind == "net" and policy not in _POLICIES:
        known += " ".join(_POLICIES.values()).split()  # until the policy is corrected
    for key, entry in reading.entries.items():
        if key in known:
            if objection := _bad_value(reading, entry):
                yield objection
        elif not (reading.layer and matters(reading.layer, key)):  # else it is a misreading
            yield _unknown_key(reading, key, known)


def _unknown_key(reading: Reading, key: str, known: list[str]) -> Objection:
    if key.startswith(";"):
        return reading.remove(key, "takes this comment for a key, and stops", "Start it with #.")
    what = f"stops at the key {key[:40]!r}, which it does not use here"
    if meant := nearest(key, known):
        return reading.remove(key, what, f"Remove the line, or write {meant} if that is meant.")
    return reading.remove(key, what)


def _bad_value(reading: Reading, entry: Entry) -> Objection | None:
    """Return the objection to a known key's value, if the parser stops at it."""
    key = entry.key
    meant = reading.section.values.get(key, "")  # without blanks or a comment
    what = f"stops at the value {entry.value[:40]!r} of {key}"
    if key in _CHOICES:
        if entry.value in _CHOICES[key]:
            return None
        if meant in _CHOICES[key]:
            return reading.write(key, meant, what)
        return reading.remove(key, what, f"Write one of {', '.join(_CHOICES[key])}.")
    is_list = key in _LISTS and not (key == "from" and reading.kind != "shortcut")
    if key in _WORDS or is_list or _NUMBER.fullmatch(entry.value):
        return None
    if re.match(r"[-+]?\.?[0-9]", meant) and abs(leading_float(meant)) < _LARGEST:
        return reading.write(key, leading_float(meant), what)
    return reading.remove(key, what, "Write a number in plain digits, or remove the line.")


DIALECT = Dialect(
    read_line=_read_line,
    read_number=_read_number,
    read_list=_read_list,
    repeats=Repeats.FATAL,
    rules=(
        _every_key_is_used,
        *rules.SHARED,
        rules.contrastive_has_a_batch,
        rules.embedding_layer_fits,
        rules.one_counter_a_class(lambda text: len(_read_list(text, int))),
        rules.anchors_fit_their_buffer(lambda text: len(_read_list(text, float))),
    ),
)
