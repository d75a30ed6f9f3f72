"""`load` and `save`: darknet's files as a trainable module, and that module as files again."""

import warnings

from torch import nn

from harness.api.boundary import public
from harness.files import StrPath
from harness.formats.network import read_network
from harness.formats.weights import WeightsFile
from harness.formats.weights_match import read_params
from harness.pipeline.loading import as_module, partial_file_notes
from harness.pipeline.saving import Saved, save_module
from harness.reference.module import Darknet


@public
def load(
    cfg: StrPath,
    weights: StrPath | None = None,
    *,
    names: StrPath | None = None,
    for_training: bool = False,
) -> Darknet:
    """Load darknet's files as a trainable module.

    What a partial file lacks starts afresh, with a warning. The helper layers of an exported cfg
    are frozen.

    Args:
        cfg: The network's cfg, which gives the module its anchors too.
        weights: Its .weights file. Default: initialise every layer.
        names: A file of class names. Default: the one that is named as the cfg.
        for_training: Scale down the kernels that were scaled up for inference, or they hardly move.

    Returns:
        The module, in eval mode. It takes RGB in 0..1.

    Raises:
        BadInput: A file cannot be read, or does not fit the cfg.
    """
    net = read_network(cfg)
    params = {}
    if weights:
        params = read_params(WeightsFile(weights), net, partial=True)
        for note in partial_file_notes(net, params):
            # Level 3 is the caller, beyond this function and the wrapper of `public`.
            warnings.warn(f"{weights}: {note} They are initialised.", stacklevel=3)
    return as_module(net, params, weights, names, for_training)


@public
def save(
    model: nn.Module,
    output: StrPath,
    *,
    verbatim: bool = False,
    for_training: bool = False,
    trust_cfg: bool = False,
    bgr: bool | None = None,
) -> Saved:
    """Write a module from `load` as `output`.weights, .cfg and, if it knows them, .names.

    The cfg is the one that was loaded, with the channels, filters and classes that the module has
    now. No engine runs.

    Args:
        model: What `load` returned, after any training or surgery.
        output: The stem of the files.
        verbatim: Copy the tensors untouched, whatever darknet's batch norm makes of them.
        for_training: Write files that darknet can train.
        trust_cfg: Write it even if its first batch norm shows other input than RGB in 0..1.
        bgr: Whether training went on with BGR. The files take RGB either way.

    Returns:
        The paths of the files.

    Raises:
        BadInput: The module is not from `load`, has diverged, or no longer computes what its cfg
            describes, or its training seems to have gone on with other input.
    """
    return save_module(model, output, verbatim, for_training, trust_cfg, bgr)
