import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import BadInput
from harness.forks.support import able_forks
from harness.forks.tidy import clean_cfg
from harness.formats import cfg
from harness.formats.kinds import ALL, KINDS
from harness.formats.names import read_names
from harness.formats.network import parse_network, read_network
from tests.support.common import CFG, cfg_file, converted
from tests.support.networks import conv, fixed, random_network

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
def test_case_11_as_editors_save_them(here, save):
    text = TEXT.replace("batch=1\n", "batch=64\n").replace("=12\n", "=12 #x\nfilters=99\n")
    (here / "a.cfg").write_bytes(save("# réseau\n" + text))
    (here / "a.names").write_bytes(save("café\ntraffic light\n猫\n"))
    assert converted(cfg="a.cfg") == converted()
    assert clean_cfg(read_network("a.cfg"), "pjreddie") == clean_cfg(read_network(CFG), "pjreddie")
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
        ("=leaky", "=silu", r"line 14, layer 0 .* would silently use relu. Write swish"),  # case 12
        ("=leaky", "=Leaky", "Write leaky"),
        ("=leaky", "=leaky # slope 0.1", "comment"),
        ("filters=12", "Filters=12", "would ignore the key 'Filters'"),
        ("filters=12", "filters=1e3", "whole number"),
        ("filters=12", "filters=2000000000", "past the limit"),
        ("[maxpool]", "[MaxPool]", r"Write \[maxpool\]"),
        ("[maxpool]", "[lstm]", "recurrent"),
        ("from=-3", "from=-30", "not an earlier layer"),
        ("classes=3", "classes=4", "filters=18"),
        ("[maxpool]", "[dropout]\n" * 5001, "at most 5000 layers"),
    ],
    ids=lambda value: value[:20],
)
def test_what_darknet_would_misread_is_refused(old, new, message):
    with pytest.raises(BadInput, match=message):
        parse_network(TEXT.replace(old, new, 1))


def test_forks_are_known(here):
    def runs_on(net):
        return [fork.name for fork in able_forks(net)]

    assert runs_on(read_network(CFG)) == list(ALL)
    assert "pjreddie" not in runs_on(read_network(cfg_file(conv(2, 3, "mish"))))  # case 12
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


@given(random_network(), st.sampled_from(ALL))
def test_the_clean_copy_means_the_same(network, fork):
    body, width, height = network
    net = parse_network(f"[net] width={width} height={height} channels=3 {body}".replace(" ", "\n"))
    again = parse_network(clean_cfg(net, fork))
    assert [(x.shape, x.arrays) for x in again.layers] == [(x.shape, x.arrays) for x in net.layers]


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
        assert all(clean_cfg(net, fork.name) for fork in able_forks(net))
