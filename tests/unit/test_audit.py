"""What the batch-norm statistics show about the order of layers and their wiring."""

import itertools
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import harness
from harness import BadInput
from harness.checkpoint.audit import audit
from harness.checkpoint.twins import undecided_twins
from harness.facts import Basis, Fact
from harness.formats import cfg
from harness.formats.cfg import format_value
from harness.formats.network import parse_network, read_network
from harness.formats.params import Params
from harness.formats.weights import WeightsFile
from harness.formats.weights_match import read_params
from harness.sample.model import ShapesYolo
from harness.sources.read import read_source
from harness.sources.request import SourceRequest
from harness.sources.weights import from_weights
from tests.support import detectors
from tests.support.common import (
    CFG,
    CHECKPOINT,
    cfg_file,
    converted,
    params_of,
    sample,
    saved,
    state,
)
from tests.support.retrained import (
    assert_computes,
    confirmed_mapping,
    edited_as_advised,
    fused,
    noise,
    offered_mapping,
    recalibrated,
)
from tests.support.seeded import photos, seeded

DETECTORS = [
    "yolo-fastest-1.0/yolo-fastest",
    "mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc",
    "mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc-v2",
    "yolo-lite/tiny-yolov2-trial3",
    "yoloface/yoloface-50k",
    "yoloface/yoloface-500k-SE",
    "erik-style-text/yolo-fastest-xl-3yolo",
]
SWAPS = int(os.environ.get("AUDIT_SWAPS", 2))  # for each detector; none has more than 108
SHAPE = (3, 192, 192)


def source_of(checkpoint, cfg=CFG, **options):
    return read_source(SourceRequest(checkpoint, **options), read_network(cfg))


def declared_backwards(tensors):
    keys = list(tensors)
    first, second = ([k for k in keys if k.startswith(f"residual.{i}")] for i in (0, 1))
    start = keys.index(first[0])
    keys[start : start + 2 * len(first)] = second + first
    return {key: tensors[key] for key in keys}


def renamed(tensors, names):
    return {names.get(key[:10], key[:10]) + key[10:]: value for key, value in tensors.items()}


def twins_exchanged():
    return renamed(state(), {"residual.0": "residual.1", "residual.1": "residual.0"})


def trained_with_reversed_concatenation():
    tensors = state()
    tensors["fine.0.0.weight"] = tensors["fine.0.0.weight"].roll(32, 1)
    return tensors


def test_twins_declared_backwards_are_repaired(here):
    done = harness.convert(saved(declared_backwards(state())), cfg=CFG, output="a.weights")
    assert done.audit == "repaired"
    assert done.output.read_bytes() == converted()
    claims = source_of("model.pth").claims
    assert claims[Fact.ORDER].basis == claims[Fact.WIRING].basis == Basis.READ


def test_untrained_twins_need_a_mapping(here):
    file = saved(ShapesYolo().state_dict())
    source = source_of(file, mapping=confirmed_mapping(file, CFG))
    assert source.claims[Fact.ORDER].basis == Basis.GIVEN
    assert Fact.WIRING not in source.claims
    assert not source.differences


def test_fused_twins_in_alphabetical_order_need_a_mapping(here):
    tensors = fused(sample()).state_dict()
    names = {"residual.0": "residual.reduce", "residual.1": "residual.expand"}
    save_file(renamed(tensors, names), "model.safetensors")
    offered = json.loads(Path(confirmed_mapping("model.safetensors", CFG)).read_text())
    assert (offered["4"], offered["5"]) == ("residual.expand.0", "residual.reduce.0")
    Path("map.json").write_text(json.dumps(offered | {"4": offered["5"], "5": offered["4"]}))
    converted("model.safetensors", mapping="map.json")
    assert_computes(sample(), CFG)


def test_without_twins_the_shapes_settle_the_order(here):
    cfg = cfg_file("[convolutional] filters=4 size=1 [convolutional] filters=2 size=1")
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 2, 1), torch.nn.Conv2d(3, 4, 1))
    source = source_of(saved({f"a{k}": v for k, v in model.state_dict().items()}), cfg)
    assert [params.key for params in source.params.values()] == ["a1.weight", "a0.weight"]
    assert source.claims[Fact.ORDER].basis == Basis.READ


def test_heads_of_one_shape_need_a_mapping(here):
    block = "[convolutional] batch_normalize=1 filters={} size=3 pad=1 activation=relu"
    head = "[convolutional] filters=6 size=1 activation=linear [yolo] mask=0 num=1 anchors=4,4"
    body = f"{block.format(12)} {block.format(16)} {head} classes=1 [route] layers=1 {head}"
    cfg = cfg_file(f"{body} classes=1", 64, 64)
    tensors = seeded(lambda: harness.load(cfg), (3, 64, 64)).state_dict()
    file = saved({key.replace("layers.", "part.1"): value for key, value in tensors.items()})
    assert list(json.loads(Path(confirmed_mapping(file, cfg)).read_text())) == ["2", "5"]
    assert converted(file, cfg, mapping="map.json") == converted(saved(tensors, "own.pth"), cfg)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    "weaken",
    [
        lambda model: recalibrated(model, noise(SHAPE)),
        lambda model: recalibrated(model, photos(SHAPE) * 0.1 + 0.45),
        lambda model: recalibrated(model, photos(SHAPE), steps=10),
        lambda model: recalibrated(model, photos(SHAPE), steps=1),
    ],
    ids=["noise", "flat images", "10 steps", "1 step"],
)
def test_weak_statistics_never_give_a_wrong_order(here, weaken, backwards):
    model = weaken(sample())
    file = saved(declared_backwards(model.state_dict()) if backwards else model.state_dict())
    try:
        converted(file)
    except BadInput as refusal:
        assert "cannot tell which tensors" in str(refusal)
        offered = json.loads(Path(offered_mapping(refusal)).read_text())
        Path("map.json").write_text(json.dumps(offered | {"4": "residual.0", "5": "residual.1"}))
        converted(file, mapping="map.json")
    assert_computes(model, CFG)


def test_made_up_statistics_are_not_called_wrong(here):
    torch.manual_seed(0)
    tensors = ShapesYolo().state_dict()
    for key, tensor in tensors.items():
        if "running" in key:
            tensor.uniform_(0.1, 1)
    source = source_of(saved(tensors), mapping=confirmed_mapping("model.pth", CFG))
    assert (source.audit, source.differences) == ("cannot-tell", [])


@pytest.mark.parametrize("placed_by", ["order", "mapping", "indices"])
def test_a_reversed_concatenation_is_refused_however_the_layers_are_placed(here, placed_by):
    tensors = trained_with_reversed_concatenation()
    keys = {index: p.keys for index, p in params_of(CHECKPOINT, read_network(CFG)).items()}
    options = {}
    if placed_by == "mapping":
        Path("map.json").write_text(json.dumps({i: own["kernel"] for i, own in keys.items()}))
        options["mapping"] = "map.json"
    elif placed_by == "indices":
        tensors = {f"m.{i}.{key}": tensors[key] for i, own in keys.items() for key in own.values()}
    with pytest.raises(BadInput, match="opposite order") as refusal:
        converted(saved(tensors), **options)
    assert "`mapping`" not in str(refusal.value)
    advised = edited_as_advised(CFG, refusal.value)
    converted("model.pth", advised, **options)
    assert_computes(sample(), advised)


class Reversed(ShapesYolo):
    def forward(self, x):
        x = self.pool(self.stem(x))
        x = x + self.residual(x)
        deep = self.deep(x)
        return [self.coarse(deep), self.fine(torch.cat([x, self.lateral(deep)], 1))]


def test_a_retyped_model_is_audited_too(here):
    file = saved(trained_with_reversed_concatenation())
    with pytest.raises(BadInput, match=r"opposite order.*model's forward"):
        converted(file, model=ShapesYolo)
    converted(file, model=Reversed)
    assert_computes(sample(), CFG)
    (swap,) = source_of(saved(twins_exchanged()), model=ShapesYolo).differences
    assert (swap.cause, swap.layer) == ("layers-swapped", 4)


def test_a_wrong_mapping_is_not_repaired_but_answered_with_a_right_one(here):
    Path("map.json").write_text('{"4": "residual.1", "ignore": ["aux.*"]}')
    file = saved(state() | {"aux.weight": torch.ones(2, 2)})
    with pytest.raises(BadInput, match=r"fit better if layer 4 takes residual\.0") as refusal:
        converted(file, mapping="map.json")
    assert converted(file, mapping=offered_mapping(refusal)) == converted()


def test_a_route_to_the_wrong_layer_is_refused(here):
    Path("wrong.cfg").write_text(CFG.read_text().replace("layers=-1,6", "layers=-1,4"))
    with pytest.raises(BadInput, match=r"layer 18 .* other inputs than layers 17, 4"):
        converted(cfg="wrong.cfg")
    assert converted(cfg="wrong.cfg", trust_cfg=True) == converted()


def exported(checkpoint=CHECKPOINT, **options):
    options = {"model": ShapesYolo, "size": (192, 192)} | options
    return harness.export(checkpoint, output="net", validate=False, **options)


def test_an_exported_cfg_holds_the_mapping(here, shared):
    file = shared / "models/yolov5n/yolov5n.pt"
    done = exported(file, model=detectors.yolov5n, size=(224, 224))
    assert converted(file, done.cfg) == done.weights.read_bytes()


def test_the_comments_place_twins_that_nothing_else_could(here):
    model = fused(sample())
    done = exported(None, model=model)
    file = saved({f"net.{k}": v for k, v in declared_backwards(model.state_dict()).items()})
    assert converted(file, done.cfg) == done.weights.read_bytes()
    for old, new in ("# 5: residual.1.0", "# 5: gone"), ("# 5: ", "# 6: "):
        Path("stale.cfg").write_text(done.cfg.read_text().replace(old, new))
        confirmed_mapping(file, "stale.cfg")


def test_comments_that_the_statistics_contradict_are_refused(here):
    done = exported()
    cfg = done.cfg
    with pytest.raises(BadInput, match="fit better") as refusal:
        converted(saved(twins_exchanged()), cfg)
    assert (
        converted("model.pth", cfg, mapping=offered_mapping(refusal)) == done.weights.read_bytes()
    )


def test_helper_layers_need_the_model(here):
    def build():
        model = sample()
        model.coarse[0][2] = torch.nn.LeakyReLU(0.2)
        return model

    done = exported(model=build)
    with pytest.raises(BadInput, match=r"this layer was added for .* Pass `model`"):
        converted(cfg=done.cfg)
    assert converted(cfg=done.cfg, model=build) == done.weights.read_bytes()


def test_a_fused_yolov7_is_not_written_with_reversed_concatenations(here, shared):
    model = seeded(detectors.yolov7_tiny, (3, 64, 64), entries=85)
    model.model[-1].ia = model.model[-1].im = torch.nn.ModuleList()
    file = saved(fused(model).state_dict())
    cfg = shared / "cfg/yolov7-tiny.cfg"
    with pytest.raises(BadInput, match="keys are those of YOLOv7") as refusal:
        converted(file, cfg)
    advised = edited_as_advised(cfg, refusal.value)
    mapping = confirmed_mapping(file, advised)
    assert source_of(file, cfg, mapping=mapping).differences[0].cause == "reversed-concat"
    ours = source_of(file, advised, mapping=mapping)
    theirs = source_of(file, advised, model=model)
    assert not theirs.binding.reversed
    assert [p.key for p in ours.params.values()] == [p.key for p in theirs.params.values()]


@pytest.fixture(params=DETECTORS)
def detector(request, shared):
    stem = shared / "models" / request.param
    net = read_network(f"{stem}.cfg")
    if "erik" in request.param:
        return net, params_of(f"{stem}.pth", net)
    params = read_params(WeightsFile(f"{stem}.weights"), net)
    return net, {i: Params(p.arrays, keys={"kernel": f"m{i}.weight"}) for i, p in params.items()}


def test_swaps_are_repaired(detector):
    net, params = detector
    result = audit(net, params)
    assert result.state == "confirmed"
    assert not undecided_twins(net, params, params, result.run)
    pairs = [
        (a.index, b.index)
        for a, b in itertools.combinations(net.weighted, 2)
        if a.arrays == b.arrays
    ]
    for a, b in random.Random(0).sample(pairs, min(SWAPS, len(pairs))):
        result = audit(net, params | {a: params[b], b: params[a]})
        assert result.moved.keys() == {a, b}
        assert result.moved[a] is params[a]


def test_reversed_concatenations_are_found(detector):
    net, params = detector
    for route in (x for x in net.layers if x.kind == "route" and len(x.input_indices) > 1):
        text = cfg.edit(
            net.text, [(route.section, {"layers": format_value(route["layers"][::-1])})]
        )
        assert audit(parse_network(text), params).rewired == {route.index: route.input_indices}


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
    tensors = harness.load(golden.cfg, golden.weights).state_dict()
    tensors["layers.62.conv.weight"] = tensors["layers.62.conv.weight"].flip(0)
    (problem,) = source_of(saved(tensors), golden.cfg).differences
    assert (problem.cause, problem.layer) == ("wiring", 62)
    assert not source_of("model.pth", golden.cfg, trust_cfg=True).differences


@pytest.mark.parametrize(("level", "contrast"), [(1.0, 0.0), (0.45, 0.05)])
def test_blank_images_raise_no_alarm(here, golden, level, contrast):
    grey = level + contrast * photos(SHAPE).mean(1).numpy()
    paths = [Path(f"{i}.npy") for i in range(len(grey))]
    for path, image in zip(paths, grey, strict=True):
        np.save(path, image)
    source = from_weights(WeightsFile(golden.weights), read_network(golden.cfg), paths)
    assert (source.audit, source.differences) == ("confirmed", [])


@pytest.mark.parametrize("name", DETECTORS[:2])
@pytest.mark.parametrize(("frozen", "contrast"), [(2 / 3, 1.0), (2 / 3, 0.15), (1 / 3, 0.15)])
def test_fine_tuning_behind_frozen_batch_norms_raises_no_alarm(
    here, shared, name, frozen, contrast
):
    stem = shared / "models" / name
    grey = 0.45 + contrast * (photos(SHAPE).mean(1, keepdim=True).expand(-1, 3, -1, -1) - 0.45)
    model = recalibrated(harness.load(f"{stem}.cfg", f"{stem}.weights"), grey, frozen)
    assert not source_of(saved(model.state_dict()), f"{stem}.cfg").differences
