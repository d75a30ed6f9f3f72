"""An error names keywords to a Python caller, and flags on the command line."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import harness
from harness import BadInput
from harness.api.keywords import with_keywords
from harness.cli import values
from harness.cli.commands import cli as commands
from harness.formats.cfg import format_value
from tests.support.common import CFG, CHECKPOINT, ROOT, SCENE, cli, converted, pasted, sample, saved

FLAG = re.compile(r"(?<![\w-])--[a-z]+(?:-[a-z]+)*")
# Of pip, tar, systemctl, the linker and darknet, and click's own.
OTHER_PROGRAMS = {
    "--no-compile",
    "--no-deps",
    "--no-input",
    "--only-binary",
    "--retries",
    "--strip-components",
    "--user",
    "--version",
    "--wrap",
    "--help",
}
OPTIONS = [
    (name, flag, option)
    for name, command in commands.commands.items()
    for option in command.params
    for flag in [*option.opts, *option.secondary_opts]
    if flag.startswith("--")
]


def texts_with_flags():
    """Every string in the source that has a flag, except for docstrings."""
    for path in (ROOT / "harness").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
            if is_text and node not in docstrings and FLAG.search(node.value):
                yield node.value


@pytest.fixture(scope="module")
def texts():
    return list(texts_with_flags())


def advice(error, pattern):
    return pasted(re.search(pattern, str(error.value))[1])


def test_every_flag_in_the_source_has_a_keyword_or_is_another_programs(texts):
    flags = {flag for text in texts for flag in FLAG.findall(text)}
    ours = {flag for _, flag, _ in OPTIONS}
    assert flags - ours <= OTHER_PROGRAMS | {"--no-bgr"}  # what --rgb is read as
    for name in commands.commands:
        for flag in OTHER_PROGRAMS:
            assert with_keywords(f"Use {flag} x.", getattr(harness, name)) == f"Use {flag} x."


def test_every_flag_of_every_command_becomes_its_keyword():
    for name, flag, option in OPTIONS:
        wanted = f"{option.name}={flag in option.opts}" if option.is_flag else f"`{option.name}`"
        assert with_keywords(f"Pass {flag}.", getattr(harness, name)) == f"Pass {wanted}."


def test_every_choice_of_every_command_becomes_a_string():
    for name, flag, option in OPTIONS:
        for word in getattr(option.type, "choices", ()):
            reworded = with_keywords(f"{flag} {word}", getattr(harness, name))
            assert pasted(reworded) == {option.name: word}


def test_no_message_in_the_source_keeps_a_flag_that_the_function_has(texts):
    messages = [
        text for text in texts if " " in text and not re.search("\n|darknet-harness ", text)
    ]
    for name in ("adapt", "check", "convert", "detect", "evaluate", "export"):
        own = {flag for command, flag, _ in OPTIONS if command == name}
        for message in messages:
            reworded = with_keywords(message, getattr(harness, name))
            outside_commands = re.sub("`[^`]*`?", "", reworded)
            assert not own & set(FLAG.findall(outside_commands)), reworded


@pytest.mark.parametrize(
    ("function", "flags", "keywords"),
    [
        ("export", "--size 192x96.", "size=(192, 96)."),
        ("export", "--mean 0.5,0.4,-1 --std 1.", "mean=(0.5, 0.4, -1), std=1."),
        ("export", "--anchors 1,2 --masks 0", "anchors=(1, 2), masks=((0,),)"),
        ("export", "--decode v3 --scale-xy 1.05,", 'decode="v3", scale_xy=1.05,'),
        ("export", "--target alexeyab or hank.", 'target="alexeyab" or target="hank".'),
        ("export", "--masks, such as 3,4/1,2.", "`masks`, such as ((3, 4), (1, 2))."),
        ("export", "--cuda-arch such as 86,90, or", '`cuda_arch` such as "86,90", or'),
        ("check", "--bn-eps 1e-05 or --rgb", "bn_eps=1e-05 or bgr=False"),
        ("check", "--engine or --darknet PATH.", '`engine` or darknet="PATH".'),
        ("check", "--model MODULE:FACTORY.", 'model="MODULE:FACTORY".'),
        ("check", "--model a.b:c(8, d=1): no", 'model="a.b:c(8, d=1)": no'),
        ("check", "Use `export --raw`.", "Use `export(raw=True)`."),
        ("check", "Use `export --model`.", "Use `export(model=...)`."),
        ("check", "`check a.pt --cfg a.cfg`", '`check("a.pt", cfg="a.cfg")`'),
        ("convert", "with -o model.onnx.", 'with output="model.onnx".'),
    ],
)
def test_values_are_written_as_python(function, flags, keywords):
    assert with_keywords(flags, getattr(harness, function)) == keywords


@given(
    st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=6),
    st.lists(st.lists(st.integers(0, 20), min_size=1, max_size=4), min_size=1, max_size=4),
)
def test_python_gets_the_values_that_the_command_line_would(numbers, masks):
    typed_numbers = format_value(numbers)
    typed_masks = "/".join(map(format_value, masks))
    reworded = with_keywords(f"--anchors {typed_numbers} --masks {typed_masks}", harness.export)
    found = pasted(reworded)
    assert list(map(float, found["anchors"])) == values.numbers(typed_numbers)
    assert list(map(list, found["masks"])) == values.masks(typed_masks)


@pytest.mark.parametrize(
    "text",
    [
        "Run `darknet-harness build --engine opencv` once.",
        "Run this: darknet-harness check a.pt --cfg a.cfg",
        "Run `pip install --target here`.",
        "pip failed:\nusage: pip install --target DIR\nTry again.",
        "gcc -o darknet failed.",
        "runs/--size/a.pt, a--size and --size.pt are missing.",
        "Expected one class named 'a --size b'.",
    ],
)
def test_other_programs_commands_and_paths_stay(text):
    assert with_keywords(text, harness.check) == text


def test_the_source_of_convert_is_not_taken_for_darknets_tarball():
    assert "source" in inspect.signature(harness.convert).parameters
    assert with_keywords("Pass --source.", harness.convert) == "Pass --source."


def test_the_users_paths_and_errors_stay(here):
    def factory():
        raise ValueError("unrecognized arguments: --size 3x3")

    with pytest.raises(BadInput, match=r"^run --bgr 2/a --std 1\.pt: "):
        converted("run --bgr 2/a --std 1.pt")
    with pytest.raises(BadInput, match="unrecognized arguments: --size 3x3"):
        converted(model=factory)


def test_the_command_line_keeps_its_flags(here):
    converted()
    with pytest.raises(BadInput) as error:
        harness.detect("out.weights", images=SCENE, cfg=CFG, max_boxes=0)
    assert str(error.value) == "Expected `max_boxes` of 1 or more, found 0."
    done = cli("detect", "out.weights", "--images", SCENE, "--cfg", CFG, "--max-boxes", 0)
    assert done.stderr == "Error: Expected --max-boxes of 1 or more, found 0.\n"


def test_a_suggested_path_with_spaces_can_be_pasted(here):
    folder = Path("my run --size 2")
    folder.mkdir()
    (folder / "net.cfg").write_text(CFG.read_text())
    (folder / "the names.names").write_text("circle\nsquare\ntriangle\n")
    options = {"cfg": folder / "net.cfg", "keep_classes": ["square"], "output": "a"}
    with pytest.raises(BadInput, match=r"^my run --size 2.the names\.names has") as error:
        harness.adapt(CHECKPOINT, **options)
    assert harness.adapt(CHECKPOINT, **options, **advice(error, r"pass (.*)\.$")).names == [
        "square"
    ]


def test_a_suggested_switch_can_be_pasted(here):
    fresh = type(sample())()
    with pytest.raises(BadInput, match="freshly initialised") as error:
        converted(fresh)
    assert converted(fresh, **advice(error, r"pass (.*)\.$"))


def test_a_suggested_size_can_be_pasted(here):
    options = {"output": "net", "validate": False}
    model = nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.Flatten(), nn.Linear(2 * 4 * 4, 3))
    with pytest.raises(BadInput, match="It runs at") as error:
        harness.export(model, size=(20, 20), **options)
    assert harness.export(model, **options, **advice(error, r"It runs at (.*)\.$"))


def test_a_suggested_scaling_can_be_pasted(here):
    tensors = sample().state_dict()
    first = next(iter(tensors))
    plain = harness.load(CFG, harness.convert(CHECKPOINT, cfg=CFG, output="a.weights").output)
    tensors[first] = tensors[first] / 255  # as if it had been trained on 0..255
    with pytest.raises(BadInput) as error:
        converted(saved(tensors))
    converted("model.pth", **advice(error, r"(std=[\d.]*\d)"))
    image = torch.rand(1, 3, 192, 192, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        found = harness.load(CFG, "out.weights")(image)
        torch.testing.assert_close(found, plain(image), atol=1e-3, rtol=1e-3)


def test_the_functions_for_modules_name_keywords_too(here):
    file = saved({"a": sample().state_dict(), "b": sample().state_dict()})
    with pytest.raises(BadInput, match="Choose one with `entry`"):
        harness.load_matching(sample(), file)
    assert harness.load_matching(sample(), file, entry="a").loaded
