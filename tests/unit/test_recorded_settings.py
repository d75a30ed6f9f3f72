"""Settings count under whatever entry a trainer saved them."""

from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.checkpoint.settings import MOST_ITEMS, numbers_in, settings_in
from harness.facts import Fact
from harness.formats.network import read_network
from tests.support.code_bases import followed, refusal, source_of
from tests.support.common import CFG, converted, sample, saved, state

ANCHORS = list(read_network(CFG).heads[0]["anchors"])
OTHERS = [size + 3 for size in ANCHORS]
ENTRIES = {
    "args": lambda **settings: {"args": Namespace(**settings)},
    "opt": lambda **settings: {"opt": SimpleNamespace(**settings)},
    "cfg": lambda **settings: {"cfg": settings},
    "nested": lambda **settings: {"config": {"model": {"yolo": settings}}},
    "listed": lambda **settings: {"cfg": [{"type": "net"}, settings]},
}


def checkpoint(entries):
    return saved({"model": state(), **entries})


@pytest.mark.parametrize("name", ENTRIES)
def test_anchors_count_under_any_entry(here, name):
    file = checkpoint(ENTRIES[name](anchors=OTHERS))
    advice = refusal(file, CFG, r"the checkpoint's \S+\.anchors")
    source = source_of(file, followed(advice, CFG))
    assert not source.differences
    assert Fact.ANCHORS in source.claims


def test_anchors_as_a_command_line_gives_them(here):
    refusal(checkpoint(ENTRIES["args"](anchors=", ".join(map(str, OTHERS)))), CFG, "args.anchors")


def test_the_other_settings_count_there_too(here):
    refusal(checkpoint(ENTRIES["args"](scale_x_y=2.0)), CFG, "has scale_x_y=1")
    refusal(checkpoint(ENTRIES["args"](anchors=3, masks=[[2, 3], [1, 2]])), CFG, "mask=")
    assert source_of(checkpoint(ENTRIES["nested"](names=list("abc"))), CFG).names == list("abc")


def test_hyperparameters_logs_and_other_models_are_no_records(here):
    optimiser = torch.optim.Adam(sample().parameters()).state_dict()
    entries = {
        "opt": Namespace(anchors=None, hyp={"anchors": 3, "anchor_t": 4.0}, mask=True),
        "train_args": {"anchors": "data/anchors.txt", "classes": [0, 2]},
        "optimizer": optimiser | {"state": {0: {"anchors": OTHERS}}},
        "log": {"names": ["loss", "recall"]},
        "teacher": state() | {"anchors": torch.tensor(OTHERS)},
    }
    file = checkpoint(entries)
    assert converted(file) == converted()
    assert not source_of(file, CFG).names


def test_the_models_own_anchors_outweigh_those_that_the_run_began_with(here):
    tensors = state() | {"anchors": torch.tensor(ANCHORS).float()}
    assert converted(saved({"model": tensors, "cfg": {"anchors": OTHERS}})) == converted()


def test_the_search_is_bounded():
    loop = {}
    loop["again"] = [loop, loop]
    assert list(settings_in({"loop": loop})) == ["", "loop"]
    wide = {f"entry{number}": {"a": 1} for number in range(2 * MOST_ITEMS)}
    assert len(settings_in(wide)) <= MOST_ITEMS + 1


@given(st.lists(st.integers(0, 999), min_size=1), st.sampled_from([",", ", ", " ", "], ["]))
def test_numbers_are_read_back_from_text(numbers, separator):
    assert numbers_in(separator.join(map(str, numbers)), 256).tolist() == numbers
