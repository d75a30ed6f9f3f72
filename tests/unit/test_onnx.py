"""ONNX files, as far as no engine is needed."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import harness
from harness.engines.onnx_runtime import OnnxModel
from tests.support.common import CFG, CHECKPOINT, NAMES, ROOT, cfg_file
from tests.support.networks import ANCHORS, START, conv, fixed, head
from tests.support.onnx_files import assert_batch_is_dynamic, seeded_weights, to_onnx

pytestmark = pytest.mark.usefixtures("here")


def written(source=CHECKPOINT, cfg=CFG, **options):
    done = to_onnx(source, cfg, validate=False, **options)
    assert done.result.verdict == "unvalidated", done.result.message
    return done.output


def test_a_detector_has_the_agreed_layout_and_says_how_to_feed_it():
    path = written(size=(96, 64), fit="letterbox")
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    shapes = {
        value.name: [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in (*model.graph.input, *model.graph.output)
    }
    rows = shapes["confs"][1]
    assert shapes == {
        "input": ["batch", 3, 64, 96],
        "boxes": ["batch", rows, 1, 4],
        "confs": ["batch", rows, 3],
    }
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 13)]
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    opened = OnnxModel(path)
    assert opened.names == NAMES.read_text().split()
    assert opened.fit == "letterbox"


@pytest.mark.parametrize("name", ["routes", "gates", "gaussian", "norm", "activations"])
def test_the_newer_layers_are_written_for_any_batch(name):
    cfg = cfg_file(fixed("alexeyab")[name], 64, 32)
    assert_batch_is_dynamic(written(seeded_weights(cfg), cfg))


def test_a_size_that_the_weights_do_not_fit_is_refused():
    cfg = cfg_file(START + "[connected] output=3 activation=linear")
    weights = seeded_weights(cfg)
    with pytest.raises(harness.BadInput, match=r"layer 1 .* only the cfg's own size"):
        written(weights, cfg, size=(32, 32))
    assert OnnxModel(written(weights, cfg)).shape == (3, 16, 16)


def test_heads_with_other_classes_are_written_only_raw():
    other = ANCHORS.replace("classes=2", "classes=1")
    cfg = cfg_file(
        f"{START} {head(21)} [yolo] {ANCHORS} [route] layers=0 {head(18)} [yolo] {other}"
    )
    weights = seeded_weights(cfg)
    with pytest.raises(harness.BadInput, match="raw_heads=True"):
        written(weights, cfg)
    assert OnnxModel(written(weights, cfg, raw_heads=True)).output_names == ["head_2", "head_5"]


def test_more_than_two_gigabytes_are_refused_before_the_weights_are_read():
    cfg = cfg_file(conv(8000, 1) + conv(8000), 2, 2)
    Path("empty.weights").touch()
    with pytest.raises(harness.BadInput, match="at most 2 GB"):
        written("empty.weights", cfg)


def test_only_a_file_as_we_wrote_it_is_replaced():
    path = written()
    model = onnx.load(written())
    model.graph.node[0].name = "edited"
    for foreign in (model.SerializeToString(), b"notes"):
        path.write_bytes(foreign)
        with pytest.raises(harness.BadInput, match="a file is there already"):
            written()
        assert path.read_bytes() == foreign


@pytest.mark.parametrize("option", [{"size": (64, 64)}, {"raw_heads": True}, {"engine": "native"}])
def test_options_for_onnx_are_refused_for_other_outputs(option):
    with pytest.raises(harness.BadInput, match="only to ONNX"):
        harness.convert(CHECKPOINT, cfg=CFG, output="out.weights", **option)


def one_node_file(node, initializers=()):
    x, y = (helper.make_tensor_value_info(name, 1, [1, 3, 2, 2]) for name in "xy")
    graph = helper.make_graph([node], "graph", [x], [y], initializers)
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    Path("theirs.onnx").write_bytes(model.SerializeToString())
    return "theirs.onnx"


@pytest.mark.parametrize("place", ["initializer", "attribute"])
def test_a_tensor_in_another_file_is_not_read_until_the_user_joins_them(place):
    values = np.arange(12, dtype=np.float32).reshape(1, 3, 2, 2)
    values.tofile("values.bin")
    tensor = numpy_helper.from_array(values, "values")
    onnx.external_data_helper.set_external_data(tensor, "values.bin")
    tensor.ClearField("raw_data")
    if place == "initializer":
        path = one_node_file(helper.make_node("Add", ["x", "values"], ["y"]), [tensor])
    else:
        path = one_node_file(helper.make_node("Constant", [], ["y"], value=tensor))
    with pytest.raises(harness.BadInput, match="kept in another file"):
        OnnxModel(path)
    onnx.save(onnx.load(path), "joined.onnx")
    assert np.array_equal(OnnxModel("joined.onnx").output(0 * values), values[0])


def test_a_custom_operator_is_refused():
    path = one_node_file(helper.make_node("Decode", ["x"], ["y"], domain="plugins"))
    with pytest.raises(harness.BadInput, match="expected standard operators"):
        OnnxModel(path)


@pytest.mark.parametrize("data", [b"", b"<html>Not found</html>", b"\x08\x07\x3a\xff\x01"])
def test_a_damaged_file_is_bad_input(data):
    Path("theirs.onnx").write_bytes(data)
    with pytest.raises(harness.BadInput, match=r"theirs\.onnx"):
        OnnxModel("theirs.onnx")


def test_only_onnx_needs_the_extra():
    program = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
sys.modules["onnx"] = sys.modules["onnxruntime"] = None
import harness
for output in ("out.weights", "out.onnx"):
    harness.convert({str(CHECKPOINT)!r}, cfg={str(CFG)!r}, output=output)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert Path("out.weights").exists()
    assert "pip install onnx onnxruntime" in done.stderr.splitlines()[-1]
