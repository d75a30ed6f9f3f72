"""Files for training, classifiers' endings, and the commands that we print, in real darknet."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import harness
from harness import BadInput
from harness.formats.network import read_network
from tests.support import training
from tests.support.branched import SIZE, branched, distances
from tests.support.common import CFG, CHECKPOINT, SCENE, converted, passed
from tests.support.seeded import resized, seeded
from tests.support.training import check_command, losses, movements, printed, set_in_net, shell


def classifier(*ending):
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU6(), nn.AdaptiveAvgPool2d(1)]
    return seeded(lambda: nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 6), *ending))


def exported(model=None, **options):
    options = {"size": (16, 16), "output": "net", "images": SCENE, "untrained": True} | options
    return harness.export(model=model or classifier(), **options)


def ending(done):
    return read_network(done.cfg).layers[-1].kind


def percentages(done):
    log = shell(printed(done.notes, "classifier predict"))
    return {name: float(percent) for percent, name in re.findall(r"([\d.]+)%: (\w+)", log)}


def train(done, stem="net", **settings):
    set_in_net(
        done.cfg, **{"batch": 4, "subdivisions": 1, "max_batches": 3, "burn_in": 0} | settings
    )
    curve = losses(shell(printed(done.notes, " train ")))
    assert np.isfinite(curve).sum() == 3
    (after,) = Path(f"{stem}.backup").glob("*.weights")
    return movements(done.cfg, done.weights, after)


def test_names_or_the_option_give_a_softmax(here):
    logits = exported(validate=False)
    assert ending(logits) == "connected"
    assert any("outputs are logits" in note for note in logits.notes)
    assert not Path("net.data").exists()
    assert percentages(exported(softmax=True, validate=False)).keys() < {
        f"class{n}" for n in range(6)
    }
    names = training.write_names()
    assert ending(exported(names=names, softmax=False, validate=False)) == "connected"
    assert ending(exported(classifier(nn.Sigmoid()), names=names, validate=False)) == "connected"
    done = exported(names=names)
    wanted = {box.name: 100 * box.score for box in passed(done).images[0].torch}
    assert percentages(done) == pytest.approx(wanted, abs=0.2)


@pytest.mark.parametrize(
    ("model", "softmax"),
    [
        (classifier(nn.Softmax(1)), False),
        (classifier(nn.Sigmoid()), True),
        (classifier()[:3], True),
    ],
)
def test_an_ending_that_cannot_be_had_is_refused(here, model, softmax):
    with pytest.raises(BadInput, match="Leave it out"):
        exported(model, softmax=softmax, validate=False)
    assert exported(model, validate=False)


@pytest.mark.parametrize("stem", ["my net's", 'a "b" $c/net', "-x/#1"])
def test_the_commands_run_whatever_the_path(here, stem):
    Path(stem).parent.mkdir(exist_ok=True)
    names = training.write_names()
    done = exported(output=stem, names=names, for_training=True, validate=False)
    assert percentages(done).keys() < set(training.CLASSES)
    listing = re.search("put your images in (.*), each", "\n".join(done.notes))[1]
    training.write_stripes(listing, 16, 6)
    folder = Path(listing).parent.absolute()
    Path(listing).write_text("".join(f"{path}\n" for path in folder.glob("*.png")) * 9)
    _, moved = train(done, listing.removesuffix(".train.txt"))
    assert len(moved) == 2


def test_a_users_data_file_is_kept(here):
    done = exported(softmax=True, validate=False)
    edited = Path("net.data").read_text().replace("top=5", "top=2")
    Path("net.data").write_text(edited)
    assert len(percentages(exported(softmax=True, validate=False))) == 2
    assert Path("net.data").read_text() == edited
    Path("net.data").write_text("classes=80\n")
    done = exported(softmax=True, validate=False)
    assert any("remove it" in note for note in done.notes)
    Path("net.data").unlink()
    assert len(percentages(exported(softmax=True, validate=False))) == 5


class Bypassed(nn.Module):
    """All of the stem's gradient comes by the shortcut."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 6, 3, 1, 1)
        self.blank = nn.Conv2d(6, 6, 1)
        self.head = nn.Linear(6, 6)
        nn.init.zeros_(self.blank.weight)

    def forward(self, x):
        x = self.stem(x).relu()
        x = nn.functional.max_pool2d(self.blank(x) + x, 3, 1, 1)
        return self.head(x.mean((2, 3)))


def test_the_original_loses_no_gradient_in_an_export_for_training(here):
    torch.manual_seed(0)
    model = Bypassed()
    training.write_stripes("net.train.txt", 16, 6)
    options = {"names": training.write_names()}
    done = exported(model, for_training=True, **options)
    passed(done)
    assert "padding for a pool" in done.cfg.read_text()
    assert not any("erase the gradient" in note for note in done.notes)
    shares, moved = train(done, decay=0, learning_rate=0.1)
    assert shares[0] > 1e-4
    assert len(moved) == 3
    done.cfg.unlink()

    default = exported(model, output="default", validate=False, **options)
    done = harness.adapt(default.weights, cfg=default.cfg, output="net")
    assert any("erase the gradient" in note for note in done.notes)
    assert train(done, decay=0, learning_rate=0.1)[0][0] < shares[0] / 10


def test_convert_writes_a_cfg_for_training_that_checks(here):
    model = classifier()
    first = exported(model, validate=False)
    options = {"model": model, "untrained": True, "std": 0.5}
    done = harness.convert(None, cfg=first.cfg, output="b.weights", for_training=True, **options)
    kinds = [layer.kind for layer in read_network(done.cfg).layers]
    assert kinds[-2:] == ["convolutional", "softmax"]
    assert len(percentages(done)) == 5
    passed(harness.check(cfg=done.cfg, weights=done.output, images=SCENE, **options))


def test_a_detector_runs_and_trains_by_the_printed_commands(here):
    converted()
    done = harness.adapt("out.weights", cfg=resized(CFG, here, 64), classes=2, output="net")
    assert any("scaled down again" in note for note in done.notes)
    Path("data/labels").mkdir(parents=True)
    training.stripes(0, 8, np.random.default_rng(0)).save("data/glyph.png")
    for code in range(32, 127):
        for size in range(8):
            Path(f"data/labels/{code}_{size}.png").symlink_to("../glyph.png")
    assert "Predicted in" in shell(printed(done.notes, "detector test"))
    training.write_squares("net.train.txt", 64, 4)
    assert train(done)[1]


def test_a_model_whose_cfg_decodes_boxes_is_refused_for_training(here):
    model = branched((64, 3), distances)
    options = {"size": SIZE, "validate": False}
    with pytest.raises(BadInput, match="for_training=False"):
        exported(model, for_training=True, **options)
    done = exported(model, for_training=False, **options)
    with pytest.raises(BadInput, match="for_training=False"):
        harness.adapt(done.weights, cfg=done.cfg, channels=4, output="b")
    assert harness.adapt(done.weights, cfg=done.cfg, channels=4, output="b", for_training=False)


def test_helper_layers_are_never_initialised(here):
    first = exported(validate=False)
    with pytest.raises(BadInput, match="layers 1, 2 hold the constants"):
        harness.adapt(first.weights, cfg=first.cfg, layers=[0], output="b")
    assert harness.adapt(first.weights, cfg=first.cfg, layers=[0, 1, 2], output="b").initialised


def test_the_call_under_unvalidated_runs(here):
    model = classifier()
    done = exported(
        model, validate=False, mean=(-0.1, 0.2, 0.3), std=0.25, bgr=True, trust_cfg=True
    )
    (call,) = re.findall(r"with your model: (.*)", "\n".join(done.notes))
    passed(eval(call, {"harness": harness, "model": model}))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "code", "pair"])
def test_the_command_under_unvalidated_runs(here, kind):
    raw = "harness.sample.model:ShapesYolo"
    if kind == "model":
        shutil.copy(CHECKPOINT, "it's.pt")
        anchors = read_network(CFG).heads[0].section.values["anchors"]
        given = f'"it\'s.pt" --model {raw} --anchors {anchors} --size 192 --for-training'
    elif kind == "code":
        Path("my code").mkdir()
        Path("my code/mine.py").write_text(
            "import torch\nfrom torch import nn\n\n\nclass Net(nn.Sequential):\n    pass\n\n\n"
            "def save():\n    layers = nn.Conv2d(3, 4, 3, 1, 1), nn.Flatten(), nn.Linear(256, 3)\n"
            "    torch.save(Net(*layers), '../net.pt')\n"
        )
        shell(f"cd 'my code' && {sys.executable} -c 'import mine; mine.save()'")
        given = "net.pt --code 'my code' --size 8 --mean -0.1,0.2,0.3 --std 0.25 --bgr --softmax"
    else:
        Path("it's.weights").write_bytes(converted())
        given = f'"it\'s.weights" --cfg {CFG}'
    log = shell(f"darknet-harness export {given} --no-validate -o 'my net'")
    assert "PASS" in shell(check_command(log))
