"""What `import harness` offers: its names, their docstrings, results as data, and modules."""

import dataclasses
import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import harness
from harness import BadInput
from harness.formats.network import read_network
from tests.support.common import CFG, CHECKPOINT, NAMES, SCENE, cli, converted, sample, state
from tests.support.labelled import write_scenes

COMMANDS = ["adapt", "build", "check", "convert", "detect", "evaluate", "export", "inspect"]


def test_dir_lists_the_functions_and_types_without_importing_torch():
    code = "import harness, sys; print(*dir(harness)); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == sorted(harness.__all__)
    assert {*COMMANDS, "Result", "Conversion", "Evaluation"} <= set(dir(harness))
    assert all(callable(getattr(harness, name)) for name in dir(harness))


@pytest.mark.parametrize("name", [*COMMANDS, "load", "save"])
def test_a_function_documents_each_argument_and_returns_an_exported_type(name):
    function = getattr(harness, name)
    signature = inspect.signature(function)
    arguments, _, rest = inspect.getdoc(function).partition("\nReturns:\n")
    assert re.findall(r"^    (\w+): ", arguments, re.MULTILINE) == list(signature.parameters)
    assert "\nRaises:\n" in rest
    returned = signature.return_annotation
    assert getattr(harness, returned.__name__) is returned


@pytest.mark.parametrize(
    "name",
    """Adaptation Build Conversion Detected Detection Export ImageDetections Inspection LayerInfo
    Method Saved TensorInfo WeightsInfo""".split(),  # noqa: SIM905
)
def test_a_result_documents_each_field(name):
    kind = getattr(harness, name)
    documented = re.findall(r"^    (\w+): ", inspect.getdoc(kind), re.MULTILINE)
    assert documented == [field.name for field in dataclasses.fields(kind)]


def test_an_inspection_holds_numbers_and_prints_as_the_command_does(here):
    size = len(converted())
    found = harness.inspect("out.weights", cfg=CFG)
    first = read_network(CFG).layers[0]
    assert found.weights == harness.WeightsInfo(size, 20, (0, 2, 0), 0)
    assert (found.input_shape, 20 + 4 * found.floats) == ((3, 192, 192), size)
    assert (found.layers[0].offset, found.layers[0].arrays) == (20, first.arrays)
    assert cli("inspect", "out.weights", "--cfg", CFG).stdout == f"{found}\n"


def test_what_adapt_and_an_unvalidated_export_assume_is_data(here):
    adapted = harness.adapt(CHECKPOINT, cfg=CFG, classes=2, output="a")
    exported = harness.export(sample(), size=(192, 192), output="b", validate=False)
    assert exported.report.verdict == "unvalidated"
    for done in (adapted, exported):
        assert harness.Fact.INPUT_SCALING in {claim.fact for claim in done.assumed}
        assert not any("Assumed:" in note for note in done.notes)


def test_a_module_in_the_checkpoints_place_gives_the_same_files(here):
    assert converted(sample()) == converted(None, model=sample()) == converted()
    back = harness.convert("out.weights", cfg=CFG, template=sample(), output="back.pth")
    assert torch.load(back.output).keys() == state().keys()

    options = {"size": (192, 192), "validate": False}
    first = harness.export(sample(), output="a", **options)
    second = harness.export(model=sample(), output="b", **options)
    assert first.weights.read_bytes() == second.weights.read_bytes()

    options = {"cfg": CFG, "layers": range(7)}
    first = harness.adapt(sample(), rest=sample(), output="c", **options)
    second = harness.adapt(CHECKPOINT, rest=CHECKPOINT, output="d", **options)
    assert first.weights.read_bytes() == second.weights.read_bytes()


def test_a_module_is_inspected_as_its_checkpoint_is():
    found = harness.inspect(sample(), cfg=CFG)
    assert (found.kind, found.problem) == ("module", None)
    assert set(found.tensors) >= set(harness.inspect(CHECKPOINT, cfg=CFG).tensors)
    assert found.tensors[0].layer == 0


def test_a_module_finds_its_checkpoints_boxes_and_can_be_a_baseline(here):
    (found,) = harness.detect(sample(), cfg=CFG, images=SCENE).images
    (wanted,) = harness.detect(CHECKPOINT, cfg=CFG, images=SCENE).images
    assert [box.name for box in found.boxes] == [box.name for box in wanted.boxes] != []
    (without_cfg,) = harness.detect(sample(), size=(192, 192), names=NAMES, images=SCENE).images
    assert without_cfg.boxes[0].box == pytest.approx(wanted.boxes[0].box, abs=1e-2)

    scenes = write_scenes(Path("set"), 2)
    for first, second in ((sample(), CHECKPOINT), (CHECKPOINT, sample())):
        result = harness.evaluate(first, against=second, cfg=CFG, images=scenes)
        assert result.map == pytest.approx(result.against.map, abs=1e-4)
        assert "ShapesYolo" in (result.method.file, result.against.method.file)


CALLS = {
    "adapt": {"cfg": CFG, "output": "a"},
    "check": {"cfg": CFG},
    "convert": {"cfg": CFG, "output": "a.weights"},
    "detect": {"images": SCENE},
    "evaluate": {"images": SCENE},
    "export": {"output": "a"},
}


@pytest.mark.parametrize("name", CALLS)
def test_two_models_and_what_is_no_module_are_refused(here, name):
    function = getattr(harness, name)
    model = sample()
    with pytest.raises(BadInput, match="Leave out `model`: a module was given"):
        function(model, model=model, **CALLS[name])
    with pytest.raises(BadInput, match=r"found SimpleNamespace\. Pass the module in its `\.model`"):
        function(SimpleNamespace(model=model), **CALLS[name])
    with pytest.raises(BadInput, match=r"Expected a path or an nn\.Module, found OrderedDict"):
        function(model.state_dict(), **CALLS[name])
    assert not list(here.iterdir())
