"""A pickled model is rebuilt on the user's own code, and the file supplies only data."""

import argparse
import copy
import os
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import harness
from harness import BadInput
from harness.checkpoint.load import load_checkpoint
from harness.formats.network import read_network
from harness.imports import put_first, temporary_imports
from harness.sources.rebuilt import rebuilt_module
from harness.tracing.recording.factory import Factory
from tests.support.common import CFG, ROOT, cfg_file, converted, sample, saved
from tests.support.seeded import photos, seeded

pytestmark = pytest.mark.usefixtures("here")

LAYERS = """
import enum
from pathlib import Path
import torch
from torch import nn
from utils import GAIN, Outsider

class Mode(enum.Enum):
    PLAIN, SCALED = "plain", "scaled"

class Net(nn.Module):
    def __init__(self, channels=3, filters=4):
        super().__init__()
        self.conv = nn.Conv2d(channels, filters, 3, padding=1)
        self.mode = Mode.SCALED
        self.act = nn.LeakyReLU(0.1)
    def forward(self, x):
        return self.act(self.conv(x) * (GAIN if self.mode is Mode.SCALED else 1))
    def forward_fuse(self, x):
        return self.conv(x)
    def touch(self, x):
        Path("touched").touch()

OldName = Net

class Focus(Net):
    def forward(self, x):
        corners = x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]
        return self.conv(torch.cat(corners, 1))

class Eager(Net):
    def __new__(cls, *arguments):
        if arguments:
            Path("touched").touch()
        return super().__new__(cls)
    def __setstate__(self, state):
        Path("touched").touch()

def _parsed(text):
    return eval(text)

class Evaluating(Net):
    def forward(self, x):
        return [_parsed(text) for text in [self.text]]

class Finalising(Net):
    def __del__(self):
        if hasattr(self, "armed"):
            Path("touched").touch()

class Head(Net):
    def forward(self, x):
        if self.grid[0].shape != x.shape:
            self.grid[0], self.anchor_grid[0] = self._make_grid(x, 0)
        return x + self.grid[0] if self.inplace else None
    def _make_grid(self, x, i):
        return torch.full_like(x, -0.5), torch.ones(1)

def touch(*arguments):
    Path("touched").touch()
"""
TOUCH = "from pathlib import Path\nPath('touched').touch()\n"


@pytest.fixture
def layers(here):
    """The module models.layers of the folder clone/, as training had it imported."""
    files = {
        "clone/models/__init__.py": "",
        "clone/models/layers.py": LAYERS,
        "clone/utils.py": "GAIN = 2.0\nfrom torch.nn.utils.parametrize import "
        "ParametrizationList as Outsider\n",
        "clone/train.py": TOUCH,
        "clone/models/__main__.py": TOUCH + "class Net(dict): ...\n",
        "outside.py": TOUCH + "class Net(dict): ...\n",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).write_text(text)
    with temporary_imports():
        put_first(str(here / "clone"))
        yield __import__("models.layers").layers
    assert not Path("touched").exists()


def rebuilt(path="model.pth", code="clone"):
    with temporary_imports():
        return rebuilt_module(load_checkpoint(path), code)[0]


def exported(path="model.pth", **options):
    options = {"size": (16, 16), "code": "clone"} | options
    return harness.export(path, output="net", validate=False, **options)


def renamed(module, name):
    """Save it with another name for its class."""
    with zipfile.ZipFile(saved(module)) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    place, _, class_name = name.rpartition(".")
    old = f"c{type(module).__module__}\n{type(module).__name__}\n".encode()
    with zipfile.ZipFile("model.pth", "w") as archive:
        for member, data in members.items():
            archive.writestr(member, data.replace(old, f"c{place}\n{class_name}\n".encode()))


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


def test_the_ema_is_rebuilt_in_float32(layers):
    ema = layers.Net().half()
    ema.extras = [np.int64(3), np.arange(2.0), range(2), argparse.Namespace(a=torch.ones(1).half())]
    saved({"model": layers.Net().half(), "ema": ema})
    module, x = rebuilt(), photos((3, 16, 16))
    assert torch.equal(module(x), ema.float()(x))
    number, array, span, settings = module.extras
    assert (number, list(array), span, settings.a.dtype) == (3, [0, 1], range(2), torch.float32)


def test_missing_code_is_asked_for_and_then_gives_the_files_of_the_module_itself(layers):
    module = layers.Net()
    module.criterion = Call(layers.touch)
    saved(module)
    del module.criterion
    with pytest.raises(BadInput, match=r'code="DIR", which holds models/layers\.py'):
        exported(code=None)
    with pytest.raises(BadInput, match="expected the class Net in"):
        exported(code="clone/models")
    with pytest.raises(BadInput, match="expected a folder"):
        exported(code="nowhere")
    done = exported()
    written = done.weights.read_bytes()
    assert "--code" in next(note for note in done.notes if "UNVALIDATED" in note)
    assert written == exported(code=None, model=module).weights.read_bytes()
    assert written == converted("model.pth", "net.cfg", code="clone")


def test_a_missing_requirement_is_named(layers):
    saved(layers.Net())
    Path("clone/utils.py").write_text("import a_requirement")
    del sys.modules["utils"], sys.modules["models.layers"]
    with pytest.raises(BadInput, match=r"models\.layers imports a_requirement, which is missing"):
        exported()


def test_without_its_code_a_pickled_model_converts_by_the_cfg():
    saved(sample())
    by_cfg = harness.convert("model.pth", cfg=CFG, output="a.weights")
    by_code = harness.convert("model.pth", cfg=CFG, output="b.weights", code=ROOT)
    assert "--code DIR" in " ".join(by_cfg.notes)
    assert not any("traced" in claim.detail for claim in by_cfg.assumed)
    assert any("traced" in claim.detail for claim in by_code.assumed)
    assert by_cfg.output.read_bytes() == by_code.output.read_bytes()


def test_a_sequential_that_only_holds_the_layers_converts_by_the_cfg():
    layers = [nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(8, 2, 1)]
    section = "[convolutional]\nfilters={}\nsize=1\nstride=1\nactivation=linear\n"
    Path("net.cfg").write_text(
        "[net]\nbatch=1\nwidth=8\nheight=8\nchannels=3\n"
        + section.format(4) * 2
        + "[route]\nlayers=-1,-2\n"
        + section.format(2)
    )
    holder = nn.Sequential(*layers)
    tensors = saved(holder.state_dict(), "tensors.pth")
    assert converted(saved(holder), "net.cfg") == converted(tensors, "net.cfg")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "models:Net"}, "Leave out `code`"),
        ({"path": None}, "Leave out `code`"),
        ({"path": "tensors.pth"}, 'only its tensors. Pass model="MODULE:FACTORY" in place of'),
        ({"size": None}, "does not record the size.*size="),
    ],
)
def test_options_that_cannot_work_are_refused(layers, options, message):
    saved(layers.Net())
    saved(layers.Net().state_dict(), "tensors.pth")
    with pytest.raises(BadInput, match=message):
        exported(**options)


@pytest.mark.parametrize(
    ("record", "shape"),
    [
        ({"train_args": {"imgsz": 24}}, (1, 32, 32)),
        ({"train_args": {"imgsz": [16, 48]}}, (1, 16, 48)),
        ({"opt": argparse.Namespace(imgsz=16)}, (1, 16, 16)),
    ],
)
def test_the_input_is_as_in_training(layers, record, shape):
    module = layers.Net(channels=1)
    module.stride = torch.tensor([8.0, 16.0])
    saved({"model": module} | record)
    assert read_network(exported(size=None).cfg).shape == shape


def test_a_first_convolution_behind_stacked_pixels_does_not_set_the_channels(layers):
    saved(layers.Focus(channels=12))
    assert read_network(exported().cfg).shape == (3, 16, 16)


@pytest.mark.parametrize("is_outdated", [False, True])
def test_a_recorded_scaling_is_used_or_else_asked_about(is_outdated):
    scaling = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    module = seeded(lambda: nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)), (3, 64, 64))
    if not is_outdated:
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in scaling.values())
        module.train()((photos((3, 64, 64)) - mean) / std)
    plain = copy.deepcopy(module)
    module.pretrained_cfg = scaling | {"input_size": (3, 64, 48)}
    answer = {"std": 1} if is_outdated else {}
    if is_outdated:
        with pytest.raises(BadInput, match=r"std=1\b.*mean=\(0\.485"):
            exported(saved(module), code=None, size=None)
    done = exported(saved(module), code=None, size=None, **answer)
    written = done.weights.read_bytes()
    assert read_network(done.cfg).shape == (3, 64, 48)
    assert written == converted("model.pth", done.cfg, **answer)
    stated = {} if is_outdated else scaling
    by_hand = exported(None, code=None, model=plain, size=(48, 64), **stated)
    assert written == by_hand.weights.read_bytes()


def test_a_scaling_that_is_recorded_for_other_channels_is_asked_about():
    module = nn.Conv2d(1, 4, 3)
    module.pretrained_cfg = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.2, 0.2)}
    with pytest.raises(BadInput, match=r"0\.4,0\.5,0\.6.*`mean` and `std`"):
        exported(saved(module), code=None)
    assert "--mean 0.5 --std 0.2" in exported(code=None, mean=0.5, std=0.2).cfg.read_text()


def test_the_rebuilt_model_contradicts_a_cfg_unless_that_is_trusted():
    module = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())
    cfg = cfg_file("[convolutional] filters=4 size=1 stride=1 activation=leaky")
    with pytest.raises(BadInput, match="relu"):
        converted(saved(module), cfg)
    done = harness.convert("model.pth", cfg=cfg, output="a.weights", trust_cfg=True)
    assert "--trust-cfg overrode" in " ".join(done.notes)
    assert done.output.read_bytes() == converted(saved(module.state_dict()), cfg)


def test_old_and_wrapped_modules_run(layers):
    head = layers.Head()
    head.grid = [torch.zeros(1, 4, 4, 4)]
    head.register_buffer("anchor_grid", torch.ones(1))
    upsample = nn.Upsample(scale_factor=2)
    del upsample.recompute_scale_factor
    fused = layers.Net()
    fused.forward = fused.forward_fuse
    saved(nn.DataParallel(nn.Sequential(nn.DataParallel(fused), upsample, head)))
    x = torch.rand(1, 3, 2, 2)
    expected = nn.functional.interpolate(fused.conv(x), scale_factor=2) - 0.5
    assert torch.equal(rebuilt()(x), expected)


def test_a_class_may_have_its_old_name(layers):
    renamed(layers.Net(), "models.layers.OldName")
    assert type(rebuilt()).__name__ == "Net"


@pytest.mark.parametrize("other", ["project", "site-packages"])
def test_the_clone_hides_other_modules_of_its_names_only_during_the_call(layers, here, other):
    module = layers.Net()
    saved(module)
    for name in ("models", "models.layers", "utils"):
        del sys.modules[name]
    sys.path.remove(str(here / "clone"))
    Path(other).mkdir()
    Path(other, "utils.py").write_text("GAIN = 5.0")
    Path(other, "models.py").write_text("")
    with Path("clone/utils.py").open("a") as file:
        file.write(
            "import os, sys, cv2, torch\nos.environ['FROM_CLONE'] = '1'\nsys.path.append('./')\n"
            "cv2.setNumThreads(7)\ntorch.save = None\ntorch.manual_seed(1)\n"
        )
    sys.path.insert(0, str(here / other))
    ours = [__import__(name) for name in ("models", "utils")]

    def process():
        state = torch.get_rng_state().tolist()
        return list(sys.path), dict(os.environ), cv2.getNumThreads(), torch.save, state

    before, x = process(), photos((3, 16, 16))
    assert torch.equal(rebuilt()(x), module(x))
    assert process() == before
    assert [sys.modules["models"], sys.modules["utils"]] == ours
    assert "models.layers" not in sys.modules
    del sys.modules["models"], sys.modules["utils"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("outside.Net", "expected the class Net"),
        ("train.Net", "expected the class Net"),
        ("models.__main__.Net", "no script is run"),
        ("__main__.Net", "no script is run"),
        ("..outside.Net", "not the name of a class"),
        ("models.layers.touch", "expected the class touch"),
        ("models.layers.Outsider", "expected the class Outsider"),
        ("models.layers.Mode", "no class of nn.Module"),
        ("torch.nn.modules.module.warnings", "no class of nn.Module"),
        ("torch.nn.modules.module.torch.hub.load", "has no torch.nn.modules.module.torch"),
        ("torch.hub.load", "expected the class load"),
    ],
)
def test_a_name_outside_the_models_code_is_neither_imported_nor_called(
    layers, here, monkeypatch, name, message
):
    renamed(layers.Net(), name)
    monkeypatch.syspath_prepend(here)
    with pytest.raises(BadInput, match=message):
        exported()


def test_a_class_that_a_library_only_imports_is_refused(layers, monkeypatch):
    renamed(layers.Net(), "torch.nn.modules.conv.Outsider")
    monkeypatch.setattr(nn.modules.conv, "Outsider", layers.Outsider, raising=False)
    with pytest.raises(BadInput, match=r"is from torch\.nn\.utils"):
        exported()


def test_no_constructor_runs_even_if_the_caller_registered_it_as_safe(layers):
    module = layers.Eager()
    module.extra = Call(layers.Eager, 1)
    saved(module)
    with torch.serialization.safe_globals([layers.Eager]):
        assert exported()
        assert layers.Eager in torch.serialization.get_safe_globals()


def _nested(depth):
    nest = []
    for _ in range(depth):
        nest = [nest]
    return nest


def _cyclic():
    nest = []
    nest.append(nest)
    return nest


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        (lambda m, code: {"forward": code.touch}, "replaces its class's own forward"),
        (lambda m, code: {"forward": m.touch}, "replaces its class's own forward"),
        (lambda m, code: {"eval": code.touch}, "replaces its class's own eval"),
        (lambda m, code: {"_call_impl": code.touch}, "replaces its class's own _call_impl"),
        (lambda m, code: {"_forward_hooks": {0: code.touch}}, "has a forward hook"),
        (lambda m, code: {"_forward_pre_hooks": {0: code.touch}}, "has a forward hook"),
        (lambda m, code: {"act": code.touch}, r"uses model\.act, which holds models\.layers\.t"),
        (lambda m, code: {"act": code.Eager}, r"uses model\.act"),
        (lambda m, code: {"act": Call(code.touch)}, r"uses model\.act"),
        (lambda m, code: {"_modules": {"conv": m.conv, "act": code.touch}}, "act is no Module"),
        (lambda m, code: {"_modules": {"conv": m.conv}}, "does not run on this code"),
        (lambda m, code: {"_modules": {"a": m}, "_non_persistent_buffers_set": {"a"}}, "limit"),
        (lambda m, code: {"extra": _cyclic()}, "past the limit"),
        (lambda m, code: {"extra": _nested(150)}, "past the limit"),
        (lambda m, code: {"extra": torch.ones(1).expand(1 << 40)}, "more values than the file"),
    ],
)
def test_an_attribute_that_is_not_data_is_refused(layers, attributes, message):
    module = layers.Net()
    vars(module).update(attributes(module, layers))
    saved(module)
    with pytest.raises(BadInput, match=message):
        exported()


def test_a_model_with_a_function_exports_from_a_factory(layers):
    module = layers.Net()
    del module.act
    module.act = torch.nn.functional.relu
    saved(module)
    with pytest.raises(BadInput, match='pass model="MODULE:FACTORY"'):
        exported()
    assert "activation=relu" in exported(code=None, model=lambda: module).cfg.read_text()


def test_other_hooks_are_dropped_and_shared_data_is_not_spelled_out(layers):
    module = layers.Net()
    module._state_dict_hooks[0] = module._state_dict_pre_hooks[0] = layers.touch
    module.conv.weight.payload = layers.touch
    module.parent = [module]
    module.doubling = [1]
    for _ in range(60):
        module.doubling = [module.doubling] * 2
    saved(module)
    assert exported()
    assert not vars(rebuilt().conv.weight)


@pytest.mark.parametrize(
    ("name", "message"), [("Evaluating", "_parsed uses eval"), ("Finalising", "defines __del__")]
)
def test_a_class_that_could_act_on_the_files_text_is_refused(layers, name, message):
    module = getattr(layers, name)()
    module.text = module.armed = "open('touched', 'w')"
    saved(module)
    del module.armed
    with pytest.raises(BadInput, match=message):
        exported()


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=5,
)


@given(LITERALS, LITERALS)
def test_a_factorys_arguments_are_read_as_python_writes_them(first, second):
    found = Factory.parse(f"nets/own.py:Net.build({first!r}, key={second!r})")
    assert found == Factory("nets.own", "Net.build", (first,), {"key": second})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("(open('touched', 'w'))", "only literals"),
        ("(resnet18)", "found resnet18. Quote text"),
        ("(*[3])", "only literals"),
        ("(**{})", "once and by name"),
        ("(a=1, a=2)", "once and by name"),
        ("(3", "one call"),
        ("(3).half()", "one call"),
        ("()", "missing 3 required.*in brackets"),
    ],
)
def test_a_factory_takes_only_literals(arguments, message):
    with pytest.raises(BadInput, match=message):
        exported(None, code=None, model=f"torch.nn:Conv2d{arguments}")
    done = exported(None, code=None, model="torch.nn:Conv2d(2, 5, kernel_size=1)", untrained=True)
    assert read_network(done.cfg).output.shape == (5, 16, 16)
    assert not Path("touched").exists()
