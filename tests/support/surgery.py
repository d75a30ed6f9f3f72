"""What every change to a module has to keep."""

import pytest

from harness import BadInput


def shapes(model):
    return {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}


def copied(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def changed(model, before):
    """The keys of `before` whose tensors are gone or different."""
    now = model.state_dict()
    return [key for key, old in before.items() if key not in now or not now[key].equal(old)]


def refused(change, model, *arguments, match, **options):
    """The change raises, and leaves the model as it was."""
    before = copied(model)
    layers = repr(model)
    with pytest.raises(BadInput, match=match):
        change(model, *arguments, **options)
    assert not changed(model, before)
    assert repr(model) == layers
