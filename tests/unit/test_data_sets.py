"""Labels in every form that people keep them in give the same boxes, or an error with its place."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.datasets.classes import NOT_IN_THE_DATA, match_classes
from harness.datasets.opening import open_data_set
from harness.datasets.yolo_text import dump_labels, read_labels
from harness.errors import BadInput
from tests.support.labelled import SHAPES, SIZE, write_coco, write_scenes

YAML = "path: set\nval: images\nnames: {0: circle, 1: square, 2: triangle}\n"


@pytest.fixture
def scenes(here):
    return write_scenes("set", 3)


def opened(images=None, labels=None):
    return open_data_set([Path(images)] if images else [], Path(labels) if labels else None)


def boxes(data):
    names = data.names or SHAPES
    found = []
    for image in data.images:
        truth = image.truth_in_pixels((SIZE, SIZE))
        rows = zip(truth.labels, truth.boxes.round(3).tolist(), strict=True)
        found += [(image.path.stem, names[label], box) for label, box in rows]
    return sorted(found)


def test_every_layout_gives_the_same_boxes(scenes):
    expected = boxes(opened("set/images", "set/labels"))
    assert len(expected) > 5
    shutil.copytree("set/images", "data/obj dir")
    for file in Path("set/labels").iterdir():
        shutil.copy(file, f"data/obj dir/{file.stem}.TXT")
    Path("data/valid.txt").write_text("".join(f"data\\obj dir\\{n}.png \r\n\r\n" for n in range(3)))
    Path("data/obj.names").write_text("\n".join(SHAPES))
    Path("data/obj.data").write_text("\ufeffvalid = data/valid.txt\r\nnames = data/obj.names\r\n")
    Path("set.YAML").write_text(YAML + "download: |\n  open('ran', 'w')\n")
    Path("set/moved.yaml").write_text(YAML.replace("set", "/gone").replace("images", "../images"))
    write_coco("set", "set/coco.json")
    for images, labels in [
        ("set", None),
        ("set/images", None),
        (None, "set/labels"),
        ("data/obj dir", None),
        ("data/valid.txt", None),
        ("data/obj.data", None),
        ("set.YAML", None),
        (None, "set/moved.yaml"),
        ("set/coco.json", None),
        ("set/images", "set/coco.json"),
        ("data/valid.txt", "set/coco.json"),
    ]:
        assert boxes(opened(images, labels)) == expected, (images, labels)
    assert not Path("ran").exists()


def test_a_data_file_is_read_from_any_working_folder(scenes, monkeypatch):
    Path("set/valid.txt").write_text("set/images/0.png\n./images/1.png\n")
    Path("set/obj.data").write_text("valid=set/valid.txt\n")
    data = Path("set/obj.data").absolute()
    monkeypatch.chdir("set/labels")
    assert [image.label_file.name for image in opened(data).images] == ["0.txt", "1.txt"]


def test_a_missing_label_file_is_background_and_all_missing_is_an_error(scenes):
    Path("set/labels/1.txt").unlink()
    data = opened("set")
    assert [len(image.truth) > 0 for image in data.images] == [True, False, True]
    assert "1 of the images" in data.notes[-1]
    Path("set/labels").rename("elsewhere")
    with pytest.raises(BadInput, match=r"no label file for any of the 3 images.*--labels"):
        opened("set")
    assert boxes(opened("set", "elsewhere")) == boxes(data)


def test_labels_that_could_belong_to_either_of_two_things_are_refused(scenes):
    Path("set/images/0.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    with pytest.raises(BadInput, match="which differ"):
        opened("set")
    assert len(opened("set", "set/labels").images) == 3
    shutil.copytree("set/images", "set/other")
    with pytest.raises(BadInput, match="would label both"):
        open_data_set([Path("set/images"), Path("set/other")], Path("set/labels"))


@pytest.mark.parametrize(
    "line, expected",
    [
        ("0 0,5 0,5 0,2 0,2", "decimal points"),
        ("person 0.5 0.5 0.2 0.2", "numbers"),
        ("0 320 240 50 50", "not pixels"),
        ("0 0.5 0.5 0.2", "width and height"),
        ("0 0.5 0.5 0.2 0.2 0.9", "width and height"),
        ("-1 0.5 0.5 0.2 0.2", "class number"),
        ("0.5 0.5 0.5 0.2 0.2", "class number"),
        ("0 0.5 nan 0.2 0.2", "from 0 to 1"),
        ("0 0.5 0.5 -0.05 0.2", "not negative"),
    ],
)
def test_a_bad_line_is_an_error_with_its_place(here, line, expected):
    Path("a.txt").write_text(f"0 0.5 0.5 0.2 0.2\n\n{line}\n")
    with pytest.raises(BadInput, match=rf"a\.txt, line 3: expected .*{expected}"):
        read_labels(Path("a.txt"))


def test_an_outline_becomes_its_box_and_keypoints_are_skipped(scenes):
    Path("set/labels/0.txt").write_text("1 0.5 0.2 0.7 0.6 0.25 0.4\n")
    assert opened("set").images[0].truth.boxes[0] == pytest.approx([0.25, 0.2, 0.45, 0.4])
    Path("pose.yaml").write_text(YAML + "kpt_shape: [1, 2]\n")
    assert opened("pose.yaml").images[0].truth.boxes[0] == pytest.approx([0.15, -0.1, 0.7, 0.6])


def test_yaml_builds_no_objects_and_keeps_names_as_text(scenes):
    text = "val: set/images\nnames: [no, 007, 1e3]\nx: !!python/object/apply:os.mkdir [ran]\n"
    Path("set.yaml").write_text(text)
    assert opened("set.yaml").names == ["no", "007", "1e3"]
    assert not Path("ran").exists()


def test_a_coco_file_with_a_stray_entry_or_another_shape_of_image_is_refused(scenes):
    document = write_coco("set", "set/coco.json")
    with pytest.raises(BadInput, match="EXIF"):
        opened("set/coco.json").images[0].truth_in_pixels((SIZE, 2 * SIZE))
    document["annotations"][2]["category_id"] = 4
    Path("set/coco.json").write_text(json.dumps(document))
    with pytest.raises(BadInput, match=r"annotations\[2\]: expected .*category_id"):
        opened("set/coco.json")


def test_classes_are_paired_by_name_where_both_sides_have_names(scenes):
    def numbers(theirs, ours):
        Path("set/labels/classes.txt").write_text("\n".join(theirs))
        return match_classes(opened("set"), len(ours), ours, "model").numbers.tolist()

    assert numbers(["tv", "Dining_Table", "dog"], ["dog", "diningtable", "tvmonitor"]) == [2, 1, 0]
    assert numbers(["Kreis", "square", "Dreieck"], SHAPES) == [0, 1, 2]
    assert numbers(SHAPES, ["triangle", "dog"]) == [2, NOT_IN_THE_DATA]
    with pytest.raises(BadInput, match="--names"):
        numbers(SHAPES, ["cat", "dog"])
    with pytest.raises(BadInput, match=r"\.txt, box \d: expected a class from 0 to 0"):
        numbers(["circle"], SHAPES)


SHARE = st.floats(0, 1)


@given(
    rows=st.lists(st.tuples(st.integers(0, 999), SHARE, SHARE, SHARE, SHARE), max_size=8),
    size=st.tuples(st.integers(1, 5000), st.integers(1, 5000)),
    start=st.sampled_from(["", "\ufeff", "\n "]),
    space=st.sampled_from([" ", "\t", "   ", "\xa0"]),
    end=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
)
def test_written_labels_are_read_back_however_they_are_saved(
    tmp_path, rows, size, start, space, end
):
    labels = [row[0] for row in rows]
    shares = np.reshape([(x, y, (1 - x) * w, (1 - y) * h) for _, x, y, w, h in rows], (-1, 4))
    text = dump_labels(labels, (shares * (size * 2)).tolist(), size).decode()
    (tmp_path / "a.txt").write_bytes((start + text.replace(" ", space).replace("\n", end)).encode())
    truth = read_labels(tmp_path / "a.txt")
    assert truth.labels.tolist() == labels
    np.testing.assert_allclose(truth.boxes, shares, atol=1e-6)


SCRAPS = [b"", b"\0", b"\xff", b"\n", b"-", b"[", b"}", b'"', b": ", b"1e999", b"null", b"9" * 400]


@pytest.mark.parametrize("name", ["labels/0.txt", "coco.json", "set.yaml", "set.data"])
def test_a_damaged_file_gives_sound_boxes_or_our_own_error(scenes, name):
    write_coco("set", "set/coco.json")
    Path("set/set.yaml").write_text(YAML)
    Path("set/valid.txt").write_text("images/0.png\n")
    Path("set/set.data").write_text("classes=3\nvalid=valid.txt\n")
    file = Path("set", name)
    whole = file.read_bytes()

    @given(st.integers(0, len(whole)), st.integers(0, 12), st.sampled_from(SCRAPS))
    def damage(start, length, scrap):
        file.write_bytes(whole[:start] + scrap + whole[start + length :])
        try:
            data = opened("set" if file.suffix == ".txt" else file)
        except BadInput:
            return
        for image in data.images:
            assert np.isfinite(image.truth.boxes).all()
            assert (image.truth.boxes[:, 2:] >= 0).all()

    damage()
