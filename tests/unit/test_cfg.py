import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import BadInput
from harness.forks.known import FORKS
from harness.forks.support import able_forks
from harness.forks.text import cfg_objections
from harness.forks.tidy import tidied
from harness.formats import cfg
from harness.formats.kinds import ALL, KINDS, REFUSED
from harness.formats.names import read_names
from harness.formats.network import parse_network, read_network
from harness.formats.weights import HEADER, WeightsFile
from harness.formats.weights_match import weights_mismatch
from tests.support.common import CFG, cfg_file, converted
from tests.support.networks import conv, fixed, meaning

TEXT = CFG.read_text()
AS_SAVED = {
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "spaces": lambda text: text.replace("\n", " \t\n  ").replace("=", " = ").encode(),
    "empty lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no last line end": lambda text: text.strip().encode(),
}


@pytest.mark.parametrize("save", AS_SAVED.values(), ids=AS_SAVED)
def test_a_cfg_and_names_are_read_however_an_editor_saved_them(here, save):
    text = TEXT.replace("batch=1\n", "batch=64\n").replace("=12\n", "=12 #x\nfilters=99\n")
    (here / "a.cfg").write_bytes(save("# réseau\n" + text))
    (here / "a.names").write_bytes(save("café\ntraffic light\n猫\n"))
    assert converted(cfg="a.cfg") == converted()
    assert meaning(read_network("a.cfg")) == meaning(read_network(CFG))
    assert read_names("a.names", 3) == ["café", "traffic light", "猫"]


def test_other_encodings(here):
    (here / "a.cfg").write_bytes(("# réseau\n" + TEXT).encode("cp1252"))
    assert converted(cfg="a.cfg") == converted()
    for encoding in ("utf-16", "cp1252"):
        (here / "a.names").write_bytes("café\n".encode(encoding))
        with pytest.raises(BadInput, match="Save it as UTF-8"):
            read_names("a.names")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("=leaky", "=silu", r"line 14, layer 0 .* would silently use relu. Write swish"),
        ("=leaky", "=Leaky", "Write leaky"),
        ("=leaky", "=leaky # slope 0.1", "comment"),
        ("filters=12", "Filters=12", "would ignore the key 'Filters'"),
        ("filters=12", "filters=1e3", "whole number"),
        ("filters=12", "filters=2000000000", "past the limit"),
        ("[maxpool]", "[MaxPool]", r"Write \[maxpool\]"),
        ("[maxpool]", "[lstm]", "recurrent"),
        ("from=-3", "from=-30", "not an earlier layer"),
        ("from=-3", "from=-3,", "comma at the end of from"),
        ("classes=3", "classes=4", "filters=18"),
        ("[maxpool]", "[dropout]\n" * 5001, "at most 5000 layers"),
    ],
    ids=lambda value: value[:20],
)
def test_what_darknet_would_misread_is_refused(old, new, message):
    with pytest.raises(BadInput, match=message):
        parse_network(TEXT.replace(old, new, 1))


@pytest.mark.parametrize("name", ["h_swish", "hswish", "hard_swish", "Hardswish", "hard-sigmoid"])
def test_a_hard_activation_is_not_taken_for_the_soft_one(name):
    with pytest.raises(BadInput, match=r"That is hard s\w+, which no darknet has. `export` builds"):
        parse_network(TEXT.replace("=leaky", f"={name}", 1))


def test_new_coords_after_a_linear_convolution_is_refused_with_its_line():
    text = TEXT + "new_coords=1\n"
    with pytest.raises(BadInput, match="Write activation=logistic") as refusal:
        parse_network(text)
    lines = text.splitlines()
    lines[int(re.search(r"line (\d+)", str(refusal.value))[1]) - 1] = "activation=logistic"
    assert parse_network("\n".join(lines)).heads[-1]["new_coords"] == 1


@pytest.mark.parametrize(("old", "new"), [("num=4", "num=6"), ("72,72", "72,72, 90,90")])
def test_anchors_that_no_mask_picks_change_nothing(old, new):
    assert meaning(parse_network(TEXT.replace(old, new))) == meaning(parse_network(TEXT))


def test_an_anchor_that_a_mask_picks_must_be_there():
    with pytest.raises(BadInput, match="expected 8 numbers in anchors for num=4, found 6"):
        parse_network(TEXT.replace(", 72,72", ""))


def test_grey_weights_are_said_to_fit_one_channel(here):
    grey = TEXT.replace("channels=3", "channels=1")
    (here / "grey.weights").write_bytes(HEADER + bytes(4 * parse_network(grey).floats))
    file = WeightsFile(here / "grey.weights")
    assert weights_mismatch(file, parse_network(TEXT)).fix == "Set channels=1 in [net]."
    assert weights_mismatch(file, parse_network(grey)) is None


def test_letter_box_is_read():
    assert parse_network(TEXT).letter_box is False
    assert parse_network(TEXT.replace("[net]", "[net]\nletter_box=1")).letter_box is True


def test_forks_are_known(here):
    def runs_on(net):
        return [fork.name for fork in able_forks(net)]

    assert runs_on(read_network(CFG)) == list(ALL)
    assert "pjreddie" not in runs_on(read_network(cfg_file(conv(2, 3, "mish"))))
    assert runs_on(read_network(cfg_file(conv(2, 3, "relu6")))) == ["hank"]


def test_every_published_cfg_parses_or_names_a_layer(shared):
    refused = []
    for path in (paths := list((shared / "cfg").rglob("*.cfg"))):
        try:
            assert read_network(path).floats
        except BadInput as error:
            refused.append(str(error))
    assert len(paths) == 95
    assert len(refused) < 16
    assert all(", layer " in message for message in refused)


words = st.text("abcxyz_019", min_size=1, max_size=6)


@given(st.lists(st.tuples(words, st.dictionaries(words, words)), min_size=1), words, words)
def test_text_round_trip_and_edit(sections, key, value):
    text = cfg.dump(cfg.Section(name, values, "a title") for name, values in sections)
    parsed = cfg.parse(text, "")
    assert [(s.name, s.values) for s in parsed] == sections
    edited = cfg.parse(cfg.edit(text, [(parsed[-1], {key: value})]), "")
    assert [s.values for s in edited] == [v for _, v in sections[:-1]] + [
        sections[-1][1] | {key: value}
    ]


values = st.sampled_from(
    ["0", "-1", "1", "2", "7", "99999999999", "1e9", "nan", ",", "1,", "-0.5", "x"]
)
lines = st.one_of(
    st.sampled_from([f"[{name}]" for name in KINDS]),
    st.builds(
        "{}={}".format, st.sampled_from(sorted({k for x in KINDS.values() for k in x.keys})), values
    ),
    st.text(max_size=8),
)
bodies = st.sampled_from([*fixed("alexeyab").values(), *fixed("pjreddie").values()])


@given(
    bodies, st.lists(st.tuples(st.integers(0, 200), lines, st.booleans()), min_size=1, max_size=4)
)
def test_a_damaged_cfg_is_read_or_refused(body, damage):
    text = f"[net] width=64 height=32 channels=3 {body}".split()
    for at, line, replaces in damage:
        text[at % len(text) : at % len(text) + replaces] = [line]
    with contextlib.suppress(BadInput):
        net = parse_network("\n".join(text))
        assert all(min(layer.shape) > 0 for layer in net.layers)
        tidy = parse_network(tidied(net, list(FORKS.values())))
        assert not any(cfg_objections(tidy, fork) for fork in FORKS.values())


def test_no_kind_is_both_supported_and_refused():
    assert not KINDS.keys() & REFUSED.keys()
