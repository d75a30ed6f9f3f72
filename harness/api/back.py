"""The way back: darknet's arrays as a checkpoint, under our key names or the user's."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness.causes import Cause
from harness.checkpoint.load import Checkpoint
from harness.checkpoint.template import fill_template
from harness.checkpoint.write import write_pickle, write_safetensors
from harness.errors import BadInput, inapplicable
from harness.facts import Basis, Fact
from harness.files import StrPath
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import DARKNET_EPS, Arrays, Params
from harness.formats.sniff import is_safetensors
from harness.reference.module import Darknet
from harness.sources.read import read_source
from harness.sources.records.code_bases import possible_epsilons
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.tracing.matching.bind import permute_inputs
from harness.tracing.recording.model import stored_for
from harness.verify.faults import wrong_filters


def write_checkpoint(
    net: Network,
    params: dict[int, Params],
    output: StrPath,
    request: SourceRequest,
    verbatim: bool,
) -> list[str]:
    """The key names come from the request's model or template. Returns notes for the user."""
    if not request.names_a_module:
        scaling = {"mean": request.mean, "std": request.std, "bgr": request.bgr or None}
        inapplicable("the way back cannot take them out of the first layer again", **scaling)
    if request.checkpoint or request.model is not None:
        source = read_source(request, net)
        _require_same_network(source)
        state, notes = _under_their_keys(net, params, source, verbatim), source.notes
        if not verbatim:
            notes += _epsilon_notes(source)
        if not (request.mean or request.std or request.bgr):
            notes.append("The checkpoint takes RGB in 0..1, as darknet does.")
    else:
        reason = "the way back uses our own keys without --model or --template"
        request.refuse_options(reason)
        inapplicable(reason, trust_cfg=request.trust_cfg or None)
        source, state = Source(net, {}), Darknet(net, params).state_dict()
        notes = ["The keys are those of harness.load(cfg), whose batch-norm epsilon is 1e-05."]
    state = {
        key: tensor.detach().clone(memory_format=torch.contiguous_format)
        for key, tensor in state.items()
    }
    template = source.checkpoint
    if Path(output).suffix.lower() == ".safetensors":
        write_safetensors(output, _spelled(state, source), template.top if template else {})
    elif template and template.top and not is_safetensors(template.path):
        notes += fill_template(template, _by_templates_keys(state, source, template))
        write_pickle(output, template.top)
    else:
        write_pickle(output, _spelled(state, source))
    return notes


def _spelled(state: dict[str, Tensor], source: Source) -> dict[str, Tensor]:
    """With the prefixes that the template's keys have, such as DataParallel's."""
    if source.binding or not source.checkpoint:
        return state
    return {source.checkpoint.spelling[key]: tensor for key, tensor in state.items()}


def _by_templates_keys(
    state: dict[str, Tensor], source: Source, template: Checkpoint
) -> dict[str, Tensor]:
    if not source.binding:
        return state
    keys = {id(tensor): key for key, tensor in template.tensors.items()}
    stored = stored_for(source.binding.model.module, template)
    return {keys[id(old)]: state[key] for key, old in stored.items() if key in state}


def _under_their_keys(
    net: Network, params: dict[int, Params], source: Source, verbatim: bool
) -> dict[str, Tensor]:
    binding, checkpoint = source.binding, source.checkpoint
    stored = checkpoint.tensors if checkpoint else {}
    before = binding.model.module.state_dict() if binding else stored
    written = {}  # by the memory of the old tensor, since a module may be registered twice
    for index, found in params.items():
        layer, own = net.layers[index], source.params[index]
        if binding and (binding.nodes[index].altered or not own.keys):
            if own.keys or len(wrong_filters(layer, found.arrays, own)):
                raise BadInput(
                    f"{layer.place()}: it combines several of the model's operations, which "
                    "cannot be taken apart again. Leave out --model, --code and --template to get "
                    "our own key names."
                )
            continue
        if binding and (order := binding.inputs[index]) is not None:
            found = permute_inputs(found, np.argsort(order))
        for name, array in _as_theirs(layer, found, own, verbatim).items():
            old = before[own.keys[name]]
            written[_memory(old)] = torch.from_numpy(array).reshape(old.shape)
    state = {key: written.get(_memory(tensor), tensor) for key, tensor in before.items()}
    if binding or not checkpoint:
        return state
    for key in state:
        if key.endswith(".implicit"):  # already folded into the heads
            state[key] = torch.full_like(state[key], ".im." in f".{key}")
    return state


def _memory(tensor: Tensor) -> tuple[int, torch.Size]:
    return tensor.data_ptr(), tensor.shape


def _require_same_network(source: Source) -> None:
    """The weights were made for the cfg, so here it is never the cfg that has to change."""
    if not source.differences:
        return
    first = source.differences[0]
    fix = "The weights were made for the cfg, so make your model follow it."
    if first.cause == Cause.NORMALISATION and not source.binding:
        fix = "The new checkpoint would take RGB in 0..1, as darknet does. Feed it that."
    elif first.cause in (Cause.NORMALISATION, Cause.BN_EPS, Cause.LAYERS_SWAPPED):
        source.require_agreement()  # an option puts these right
    raise BadInput(f"{first.message} {fix}" + ("" if source.binding else " Then pass --trust-cfg."))


def _epsilon_notes(source: Source) -> list[str]:
    """The variances are adjusted to it, so a wrong one spoils them."""
    claim = source.claims.get(Fact.EPSILON)
    if not claim:
        return []
    candidates, code_bases = possible_epsilons(source)
    if claim.basis == Basis.GUESSED and len(candidates) > 1:
        options = " or ".join(f"--bn-eps {eps:g}" for eps in candidates)
        raise BadInput(
            f"The template's keys fit {code_bases}, with different batch-norm epsilons. Look at "
            f"BatchNorm2d in your code, and pass {options}."
        )
    return [f"The variances are adjusted to the epsilon {claim.detail}."]


def _as_theirs(layer: Layer, found: Params, own: Params, verbatim: bool) -> Arrays:
    if own.lift:
        found = found.lifted(-own.lift)
        own = own.lifted(-own.lift)
    arrays = dict((found.fused() if found.normalised and not own.normalised else found).arrays)
    if own.normalised:
        arrays["bias"] = np.zeros_like(arrays["mean"])
        if not verbatim and own.eps != DARKNET_EPS:
            arrays["variance"] = arrays["variance"] + np.float32(DARKNET_EPS - own.eps)
    for name, array in arrays.items():
        lost = name not in own.keys and not np.array_equal(array, own.arrays.get(name, 0 * array))
        layer.require(
            not lost, "", f"the file has a {name} here, and the model has no place for it."
        )
    return {name: arrays[name] for name in own.keys}
