"""When a classifier gets a [softmax], and which forks can go on after one."""

import pytest
import torch
from torch import nn

import harness
from harness.forks.support import able_forks
from harness.formats.network import parse_network, read_network
from tests.support.common import ASTRONAUT, passed
from tests.support.seeded import seeded

ALL = {"pjreddie", "alexeyab", "hank", "opencv"}
CONV = "[convolutional] filters=4 size=1 activation=linear"
CONNECTED = "[connected] output=4 activation=linear"


class Classifier(nn.Module):
    """A convolution's maps of class scores, which `end` turns into the output."""

    def __init__(self, end, classes=4):
        super().__init__()
        self.names = list("abcd")[:classes]
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.scores = nn.Conv2d(8, classes, 1)
        self.end = end

    def forward(self, x):
        return self.end(self.scores(self.stem(x)))


def pooled(x):
    return x.mean((2, 3))


def highest(x):
    return x.amax((2, 3))


def classifier(end=pooled, classes=4):
    return seeded(lambda: Classifier(end, classes), (3, 32, 32))


def exported(model, *checkpoint, **options):
    options |= {"size": (32, 32), "output": "net", "images": ASTRONAUT, "engine": "opencv"}
    done = harness.export(*checkpoint, model=model, **options)
    passed(done)
    return done


def ends_in_softmax():
    return read_network("net.cfg").output.kind == "softmax"


def guesses_scores(done):
    return any((claim.fact, claim.basis) == ("class-scores", "guessed") for claim in done.assumed)


PROBABILITIES = {
    "mean": lambda x: pooled(x.sigmoid()),
    "maximum": lambda x: highest(x.sigmoid()),
    "mean of two": lambda x: (pooled(x.sigmoid()) + highest(x.sigmoid())) / 2,
}


@pytest.mark.parametrize("end", PROBABILITIES.values(), ids=PROBABILITIES)
def test_probabilities_get_no_softmax(here, end):
    assert not guesses_scores(exported(classifier(end)))
    assert not ends_in_softmax()


def test_a_sigmoid_that_is_scaled_past_one_gives_logits(here):
    exported(classifier(lambda x: pooled(x.sigmoid()) * 10))
    assert ends_in_softmax()


def test_a_softmax_is_a_guess_unless_it_was_asked_for(here):
    assert guesses_scores(exported(classifier()))
    assert ends_in_softmax()
    assert not guesses_scores(exported(classifier(), softmax=True))


def test_a_multi_label_loss_prevents_the_softmax_unless_it_is_asked_for(here):
    model = classifier()
    model.criterion = nn.BCEWithLogitsLoss()
    assert "BCEWithLogitsLoss" in " ".join(exported(model).notes)
    assert not ends_in_softmax()
    exported(model, softmax=True)
    assert ends_in_softmax()


@pytest.mark.parametrize(
    ("settings", "is_multi_label"),
    [
        ({"task": "multilabel"}, True),
        ({"problem_type": "multi_label_classification"}, True),
        ({"multi_label": True}, True),
        ({"loss": "BCEWithLogitsLoss"}, True),
        ({"task": "multiclass", "multi_label": False, "name": "not_multilabel"}, False),
    ],
)
def test_a_checkpoints_settings_show_multi_label_training(here, settings, is_multi_label):
    model = classifier()
    torch.save({"state_dict": model.state_dict(), "hyper_parameters": settings}, "m.ckpt")
    notes = " ".join(exported(model, "m.ckpt").notes)
    assert ("multi-label" in notes) == is_multi_label
    assert ends_in_softmax() != is_multi_label


def test_a_single_score_gets_no_softmax(here):
    assert "one score" in " ".join(exported(classifier(classes=1)).notes)
    assert not ends_in_softmax()


@pytest.mark.parametrize(
    ("scores", "rest", "forks"),
    [
        (CONV, CONNECTED, ALL),
        (CONV, f"[route] layers=-1,-2 {CONNECTED}", ALL),
        (CONV, CONV, {"opencv"}),
        (CONV, f"[route] layers=-2,-1 {CONV}", {"opencv"}),
        (CONV, "[shortcut] from=-2 activation=linear", {"opencv"}),
        (CONV, "[scale_channels] from=0", {"hank", "opencv"}),
        (CONV, "[route] layers=-2 [sam] from=-2", {"opencv"}),
        (CONNECTED, "[scale_channels] from=0", {"hank", "opencv"}),
        (CONNECTED, "[sam] from=1", {"hank"}),
        (CONNECTED, f"[dropout] {CONV}", set()),
    ],
)
def test_the_forks_that_go_on_after_a_softmax(scores, rest, forks):
    text = f"[net] width=32 height=32 channels=3 {CONV} [avgpool] {scores} [softmax] {rest}"
    net = parse_network(text.replace(" ", "\n"))
    assert {fork.name for fork in able_forks(net)} == forks


def test_a_softmax_gate_runs_only_where_it_can(here):
    model = classifier(lambda x: pooled(x * x.mean((2, 3), keepdim=True).softmax(1)))
    assert set(exported(model).runs_on) == {"hank", "opencv"}


def test_a_mean_of_softmaxes_runs_only_on_opencv(here):
    model = classifier(lambda x: (pooled(x).softmax(1) + highest(x).softmax(1)) / 2)
    with pytest.raises(harness.BadInput, match=r"\[softmax\] no shape.*opencv"):
        exported(model, target="alexeyab")
    assert list(exported(model).runs_on) == ["opencv"]
    assert not ends_in_softmax()


def test_a_model_that_no_fork_can_run_has_to_end_at_its_softmaxes(here):
    def both(x):
        return pooled(x).softmax(1), highest(x).softmax(1)

    model = classifier(lambda x: nn.functional.elu(sum(both(x))))
    with pytest.raises(harness.BadInput, match="End the model before"):
        exported(model)
    model.end = both
    model.names = []
    exported(model)
