"""A cfg fails if the batch-norm statistics fit other activations, pools or route groups better."""

from pathlib import Path

import pytest
from torch import nn

import harness
from harness.checkpoint.audit import audit
from harness.checkpoint.rival_search import better_rival
from harness.checkpoint.statistics import AuditRun
from harness.formats.network import parse_network, read_network
from harness.formats.weights import WeightsFile
from harness.formats.weights_match import read_params
from harness.sources.weights import from_weights
from tests.support.code_bases import followed, refusal, source_of
from tests.support.common import CFG, CHECKPOINT, cfg_file, converted, sample, saved
from tests.support.retrained import noise, recalibrated
from tests.support.seeded import photos, seeded

SHAPE = (3, 96, 96)
CONV = "[convolutional] batch_normalize=1 filters=32 size=3 pad=1 stride=2 activation=leaky"
PROJECTION = "[convolutional] batch_normalize=1 filters=32 size=1 activation=linear"


def test_the_golden_checkpoint_with_relu_for_leaky_is_refused(here, golden):
    Path("relu.cfg").write_text(golden.cfg.read_text().replace("=leaky", "=relu"))
    refusal(golden.checkpoint, "relu.cfg", "replace every activation=relu with activation=leaky")
    trusted = source_of(golden.checkpoint, "relu.cfg", trust_cfg=True)
    assert not trusted.differences
    assert any("overrode" in note and "activation=leaky" in note for note in trusted.notes)


def test_a_lone_file_with_another_activation_in_its_backbone(here, golden):
    Path("mixed.cfg").write_text(golden.cfg.read_text().replace("=leaky", "=mish", 27))
    file = WeightsFile(golden.weights)
    (found,) = from_weights(file, read_network("mixed.cfg"), []).differences
    assert found.cause == "activation"
    assert "replace every activation=mish with activation=leaky" in found.fix
    assert not from_weights(file, read_network(golden.cfg), []).differences


def test_a_model_that_is_built_with_another_activation(here):
    wrong = sample()
    for part in wrong.modules():
        for name, child in part.named_children():
            if isinstance(child, nn.LeakyReLU):
                setattr(part, name, nn.SiLU())
    options = {"size": (192, 192), "output": "net", "decode": "v3", "validate": False}
    with pytest.raises(harness.BadInput, match=r"activation=leaky.*Build the model as"):
        harness.export(model=wrong, **options)
    assert harness.export(model=sample(), **options).cfg.exists()


def test_one_activation_that_was_left_out(here):
    line = read_network(CFG).layers[4].line("activation")
    wrong = followed(f"activation=linear at line {line}", CFG).rename("wrong.cfg")
    advice = refusal(CHECKPOINT, wrong, f"write activation=leaky at line {line}\\.")
    assert converted(cfg=followed(advice, wrong)) == converted()


def trained(body):
    """A checkpoint whose statistics come from the photographs under this cfg."""
    cfg = cfg_file(body, *SHAPE[1:], path="true.cfg")
    model = seeded(lambda: harness.load(cfg))
    return saved(recalibrated(model, photos(SHAPE, 5)).state_dict())


SLIPS = {
    "a mish backbone before a leaky neck": (
        f"{CONV} {CONV} {CONV}".replace("leaky", "mish") + f" {CONV} {CONV}",
        "=mish",
        "=leaky",
    ),
    "a pool's size": (f"{CONV} [maxpool] stride=1 size=9 {CONV} {CONV}", "size=9", "size=3"),
    "a route's group": (
        f"{CONV} [route] layers=-1 groups=2 group_id=1 {CONV} {CONV}",
        "group_id=1",
        "group_id=0",
    ),
}


@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_that_keeps_every_shape_is_refused_with_its_lines(here, name):
    body, right, wrong = SLIPS[name]
    checkpoint = trained(body)
    cfg = cfg_file(body.replace(right, wrong), *SHAPE[1:])
    advice = refusal(checkpoint, cfg, "clearly better")
    assert followed(advice, cfg).read_text() == Path("true.cfg").read_text()
    assert not source_of(checkpoint, "followed.cfg").differences


def test_activations_that_fit_equally_well_are_all_named(here):
    body = f"{CONV} {PROJECTION} [shortcut] from=-2 activation=relu {CONV}"
    checkpoint = trained(body)
    cfg = cfg_file(body.replace("=relu", "=linear"), *SHAPE[1:])
    refusal(checkpoint, cfg, r"activation=leaky clearly.*They fit relu\b.* about as well")
    assert not source_of(checkpoint, "true.cfg").differences


def test_an_average_pool_that_the_cfg_calls_a_max_pool(here):
    body = f"{CONV} [local_avgpool] size=2 stride=2 {CONV} {CONV}"
    checkpoint = trained(body)
    assert not source_of(checkpoint, "true.cfg").differences
    cfg = cfg_file(body.replace("local_avgpool", "maxpool"), *SHAPE[1:])
    refusal(checkpoint, cfg, r"write \[local_avgpool\] at line")


@pytest.mark.parametrize("steps", [None, 3, 10])
def test_other_images_and_short_training_raise_no_alarm(here, steps):
    model = recalibrated(sample(), noise((3, 192, 192)), steps=steps)
    assert not source_of(None, CFG, model=model, bgr=False).differences


def test_a_correct_model_costs_no_second_run(golden, monkeypatch):
    net = parse_network(golden.cfg.read_text())
    found = audit(net, read_params(WeightsFile(golden.weights), net))
    monkeypatch.delattr(AuditRun, "rerun")
    assert better_rival(found.run, found.other_batches) is None
