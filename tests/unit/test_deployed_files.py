"""Which forks take a cfg and a names file as they are, and how a cfg is made to suit the others."""

import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from harness import BadInput
from harness.causes import Cause
from harness.engines.job import CFG, Job
from harness.forks.builds import build_faults, observed_layers
from harness.forks.known import ALEXEYAB, FORKS, HANK, OPENCV, ORIGINAL
from harness.forks.portability import portability
from harness.forks.text import cfg_objections
from harness.forks.tidy import tidied
from harness.formats import cfg
from harness.formats.network import parse_network
from tests.support import real_forks
from tests.support.networks import meaning
from tests.support.untidy import EDITS, NAMES, TIDY, untidy_cfgs

EVERY_FORK = list(FORKS.values())
recorded_forks = pytest.mark.parametrize("fork", [ALEXEYAB, HANK], ids=lambda fork: fork.name)


@pytest.mark.parametrize(
    ("edit", "left_out", "line", "fix"),
    [
        ("batch below subdivisions", [ORIGINAL], "subdivisions=16", "Write subdivisions=1"),
        ("comment on a header", [ORIGINAL, ALEXEYAB], "[yolo] # coarse head", "Write [yolo]"),
        ("BOM", [ORIGINAL, ALEXEYAB, HANK], "\ufeff[net]", "without a BOM"),
        ("CRLF", [ORIGINAL], "[net]", "(LF) line ends"),
        ("CR", EVERY_FORK, "[net]", "(LF) line ends"),
        ("batch twice", [HANK], "batch=64", "Remove one of them"),
        ("max_crop", [HANK], "max_crop=448", "Remove the line"),
        ("mosiac", [HANK], "mosiac=1", "write mosaic"),
        ("exponent", [HANK], "decay=5e-4", "Write decay=0.0005"),
        ("activation twice", [HANK, OPENCV], "activation=tanh", "Remove"),
        ("no activation", [OPENCV], "[convolutional]", "Add activation=logistic"),
        ("no upsample stride", [OPENCV], "[upsample]", "Add stride=2"),
        ("[conv]", [OPENCV], "[conv]", "Write [convolutional]"),
        ("no mask", [OPENCV], "[yolo]", "Add mask=0,1"),
        ("num above the anchors", [OPENCV], "num=6", "Write num=4"),
    ],
    ids=lambda value: value if isinstance(value, str) and value in EDITS else "",
)
def test_a_fork_is_left_out_with_the_line_and_its_fix(edit, left_out, line, fix):
    net = parse_network(EDITS[edit](TIDY), "a.cfg")
    found = portability(net)
    assert found.forks == [fork for fork in EVERY_FORK if fork not in left_out]
    for fork in left_out:
        first = found.obstacles[fork][0]
        number = int(re.match(r"a.cfg, line (\d+)", first.message)[1])
        assert net.text.splitlines()[number - 1] == line
        assert first.cause == Cause.CFG_TEXT
        assert fork.title in first.message
        assert fix in first.fix
    assert portability(parse_network(tidied(net, left_out))).forks == EVERY_FORK


def test_an_empty_first_line_shifts_every_label():
    net, data = parse_network(TIDY), NAMES["empty first line"]
    for obstacles in portability(net, ("a.names", data)).obstacles.values():
        assert [(x.cause, x.fix) for x in obstacles] == [(Cause.NAMES, "Remove the line.")]
        assert obstacles[0].message.startswith("a.names, line 1:")
    assert portability(net, ("a.names", data[1:])).forks == EVERY_FORK


def test_a_high_thresh_is_noted_for_opencv():
    (caveat,) = portability(parse_network(TIDY + "thresh=.6\n")).caveats
    assert "OpenCV 4 reports no score below thresh=0.6" in caveat


def test_tidying_touches_only_what_a_listed_fork_objects_to():
    text = EDITS["max_crop"](EDITS["comment on a header"](TIDY))
    net = parse_network(text)
    assert tidied(net, [OPENCV]) == text
    assert tidied(net, [HANK]) == text.replace("max_crop", "# max_crop")
    assert tidied(net, [ORIGINAL]) == text.replace("] # coarse", "]\n# coarse")


@given(
    st.sampled_from(list(untidy_cfgs().values())),
    st.lists(st.sampled_from(list(EDITS.values())), max_size=6),
    st.lists(st.sampled_from(EVERY_FORK), min_size=1, unique=True),
)
def test_a_tidied_cfg_means_the_same_and_stays_as_it_is(text, edits, forks):
    for edit in edits:
        text = edit(text)
    try:
        net = parse_network(text)
    except BadInput:
        assume(False)
    tidy = parse_network(tidied(net, forks))
    assert meaning(tidy) == meaning(net)
    assert not any(cfg_objections(tidy, fork) for fork in forks)
    assert tidied(tidy, forks) == tidy.text


def staged(folder, text, fork, threshold=0.5):
    Job(folder, parse_network(text), 1, threshold).stage(fork)
    return cfg.read_text(folder / CFG)


def test_an_engine_gets_the_users_own_bytes_if_it_can_take_them(here):
    text = EDITS["CRLF"](EDITS["Latin-1 comment"](EDITS["batch of 64"](TIDY)))
    for fork in (ALEXEYAB, HANK, OPENCV):
        assert staged(here, text, fork) == text
    assert staged(here, text, ORIGINAL) == text.replace("\r", "")


def test_opencvs_thresh_is_lowered_only_for_a_lower_threshold(here):
    assert staged(here, TIDY, OPENCV, 0.2) == TIDY
    assert staged(here, TIDY, OPENCV, 0.1) == TIDY.replace("[yolo]\n", "[yolo]\nthresh=0\n")


def recorded_disagreements(nets, fork):
    record = real_forks.read_record(fork)
    cases = real_forks.with_tidy_copies(nets, fork)
    return real_forks.disagreements(cases, fork, lambda net: record[real_forks.digest(net.text)])


@recorded_forks
def test_untidy_cfgs_as_recorded(fork):
    assert recorded_disagreements(real_forks.untidy(), fork) == {}


@recorded_forks
def test_published_cfgs_as_recorded(fork, shared):
    assert recorded_disagreements(real_forks.published(shared), fork) == {}


@recorded_forks
def test_names_files_as_recorded(fork):
    record = real_forks.read_record(fork)
    assert real_forks.names_disagreements(fork, lambda data: record[real_forks.digest(data)]) == {}


@recorded_forks
def test_the_avx_pool_fault_as_recorded(fork):
    assert recorded_disagreements(real_forks.pools(), fork) == {}


@recorded_forks
def test_the_swish_fault_is_predicted_with_a_margin(fork):
    record = real_forks.read_record(fork)
    ran, claimed = [], []
    for lowest in real_forks.SWISH_INPUTS:
        net = real_forks.swish_down_to(lowest)
        (swish,) = observed_layers(net)
        ran.append(record[real_forks.digest(net.text)])
        claimed.append(not build_faults(net, fork, {swish.index: -lowest}))
        assert not build_faults(net, OPENCV, {swish.index: -lowest})
    assert ran == [True, True, False]
    assert claimed == [True, False, False]
