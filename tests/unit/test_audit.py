"""The audit of a mapping that rests on order alone."""

import itertools
import os
import random

import pytest
import torch

import harness
from harness import BadInput
from harness.checkpoint.audit import audit
from harness.formats import cfg
from harness.formats.cfg import spell
from harness.formats.fit import read_params
from harness.formats.network import parse_network, read_network
from harness.formats.weights import WeightsFile
from harness.sample.model import ShapesYolo
from tests.support.common import CFG, converted, params_of, saved, state

DETECTORS = [
    "yolo-fastest-1.0/yolo-fastest",
    "mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc",
    "mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc-v2",
    "yolo-lite/tiny-yolov2-trial3",
    "yoloface/yoloface-50k",
    "yoloface/yoloface-500k-SE",
    "erik-style-text/yolo-fastest-xl-3yolo",
]
SWAPS = int(os.environ.get("AUDIT_SWAPS", 12))  # for each detector; none has more than 108


def declared_backwards(tensors):
    keys = list(tensors)
    first, second = ([k for k in keys if k.startswith(f"residual.{i}")] for i in (0, 1))
    start = keys.index(first[0])
    keys[start : start + 2 * len(first)] = second + first
    return {key: tensors[key] for key in keys}


def test_case_6_is_repaired(here):
    done = harness.convert(saved(declared_backwards(state())), cfg=CFG, output="a.weights")
    assert done.audit == "repaired"
    assert done.output.read_bytes() == converted()


def test_case_6_is_refused_where_nothing_can_tell(here):
    tensors = ShapesYolo().state_dict()
    assert harness.convert(saved(tensors), cfg=CFG, output="a.weights").audit == "cannot-tell"
    with pytest.raises(BadInput, match="cannot tell which tensors"):
        converted(saved(declared_backwards(tensors)))


def test_made_up_statistics_are_not_called_wrong(here):
    torch.manual_seed(0)
    tensors = ShapesYolo().state_dict()
    for key, tensor in tensors.items():
        if "running" in key:
            tensor.uniform_(0.1, 1)
    assert harness.convert(saved(tensors), cfg=CFG, output="a.weights").audit == "cannot-tell"


@pytest.fixture(params=DETECTORS)
def detector(request, shared):
    stem = shared / "models" / request.param
    net = read_network(f"{stem}.cfg")
    if "erik" in request.param:
        return net, params_of(f"{stem}.pth", net)
    return net, read_params(WeightsFile(f"{stem}.weights"), net)


def test_swaps_are_repaired(detector):
    net, params = detector
    assert audit(net, params, list(params)).state == "confirmed"
    pairs = [
        (a.index, b.index)
        for a, b in itertools.combinations(net.weighted, 2)
        if a.arrays == b.arrays
    ]
    for a, b in random.Random(0).sample(pairs, min(SWAPS, len(pairs))):
        result = audit(net, params | {a: params[b], b: params[a]}, list(params))
        assert result.params.keys() == {a, b}
        assert result.params[a] is params[a]


def test_reversed_concatenations_are_refused(detector):
    net, params = detector
    for route in (x for x in net.layers if x.kind == "route" and len(x.sources) > 1):
        text = cfg.edit(net.text, [(route.section, {"layers": spell(route["layers"][::-1])})])
        problem = audit(parse_network(text), params, list(params)).problem
        assert (problem.cause, problem.layer) == ("reversed-concat", route.index)


def test_anonymous_keys_through_convert(here, golden):
    tensors = torch.load(golden.checkpoint, weights_only=True)["model"]
    modules = [list(g) for _, g in itertools.groupby(tensors, lambda key: key.split(".")[1])]
    twins = [i for i, keys in enumerate(modules) if keys[0].split(".")[1] in ("72", "77")]
    modules[twins[0]], modules[twins[1]] = modules[twins[1]], modules[twins[0]]
    names = {
        k: f"m{i}.{k.split('.', 2)[2].lower()}" for i, keys in enumerate(modules) for k in keys
    }
    file = saved({new: tensors[old] for old, new in names.items()})
    assert converted(file, golden.cfg, verbatim=True)[20:] == golden.weights.read_bytes()[20:]


def test_a_layer_from_another_model_is_refused(here, golden):
    net = read_network(golden.cfg)
    params = read_params(WeightsFile(golden.weights), net)
    params[62].arrays["kernel"] = params[62].arrays["kernel"][::-1].copy()
    problem = audit(net, params, list(params)).problem
    assert (problem.cause, problem.layer) == ("wiring", 62)
