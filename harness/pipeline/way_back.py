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
from harness.formats.implicit import is_implicit_key, neutral_value
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import DARKNET_EPS, Arrays, Params
from harness.formats.sniff import is_safetensors
from harness.pipeline.shared_modules import Memory, at_one_scale, memory
from harness.pipeline.template_records import follow_names, names_of_weights, require_cfgs_anchors
from harness.reference.module import Darknet
from harness.sources.read import read_source
from harness.sources.records.code_bases import possible_epsilons
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.surgery.class_channels import class_layers
from harness.tracing.matching.bind import permute_inputs
from harness.tracing.recording.model import stored_for
from harness.verify.faults import wrong_filters


def write_checkpoint(
    net: Network,
    params: dict[int, Params],
    output: StrPath,
    request: SourceRequest,
    verbatim: bool,
    names: StrPath | None,
) -> list[str]:
    """Write the arrays under the keys of the request's model or template, or else under our own.

    Returns:
        Notes for the user.
    """
    if not request.names_a_module:
        reason = "the way back cannot take them out of the first layer again"
        inapplicable(reason, mean=request.mean, std=request.std, bgr=request.bgr or None)
    if not request.checkpoint and request.model is None:
        reason = "the way back uses our own keys without --model or --template"
        request.refuse_options(reason)
        inapplicable(reason, trust_cfg=request.trust_cfg or None, names=names)
        _write_state(Darknet(net, params).state_dict(), Source(net, {}), output)
        return ["The keys are those of harness.load(cfg), whose batch-norm epsilon is 1e-05."]

    source = read_source(request, net)
    class_names = None
    if class_layers(net) <= params.keys():
        require_cfgs_anchors(source)
        class_names = names_of_weights(source, names, request.trust_cfg)
    else:  # the template's own heads stay, and its records with them
        inapplicable("the file is partial, and lacks the class scores", names=names)
    _require_same_network(source)
    state = _under_their_keys(net, params, source, request, verbatim)
    notes = list(source.notes)
    if class_names:
        notes += follow_names(source, class_names, _keeps_entries(source, output))
    if not verbatim:
        notes += _epsilon_notes(source)
    if not (request.mean or request.std or request.bgr):
        notes.append("The checkpoint takes RGB in 0..1, as darknet does.")
    return notes + _write_state(state, source, output)


def _write_state(state: dict[str, Tensor], source: Source, output: StrPath) -> list[str]:
    """Write a state dict, with the template's other entries if there is one. Return notes."""
    state = {
        key: tensor.detach().clone(memory_format=torch.contiguous_format)
        for key, tensor in state.items()
    }
    template = source.checkpoint
    notes: list[str] = []
    if _is_for_safetensors(output):
        write_safetensors(output, _with_prefixes(state, source), template.top if template else {})
    elif template and _keeps_entries(source, output):
        notes += fill_template(template, _by_templates_keys(state, source, template))
        write_pickle(output, template.top)
    else:
        write_pickle(output, _with_prefixes(state, source))
    return notes


def _is_for_safetensors(output: StrPath) -> bool:
    return Path(output).suffix.lower() == ".safetensors"


def _keeps_entries(source: Source, output: StrPath) -> bool:
    """Say whether the new file is the template's whole pickle, with new tensors in it."""
    template = source.checkpoint
    if not template or not template.top:
        return False
    return not (is_safetensors(template.path) or _is_for_safetensors(output))


def _with_prefixes(state: dict[str, Tensor], source: Source) -> dict[str, Tensor]:
    """Give the keys the prefixes that the template's have, such as DataParallel's."""
    if source.binding or not source.checkpoint:
        return state
    return {source.checkpoint.spelling[key]: tensor for key, tensor in state.items()}


def _by_templates_keys(
    state: dict[str, Tensor], source: Source, template: Checkpoint
) -> dict[str, Tensor]:
    """Rename a module's keys to the template's, to which a trainer may have added a prefix."""
    if not source.binding:
        return state
    keys = {id(tensor): key for key, tensor in template.tensors.items()}
    stored = stored_for(source.binding.model.module, template)
    return {keys[id(old)]: state[key] for key, old in stored.items() if key in state}


def _under_their_keys(
    net: Network, params: dict[int, Params], source: Source, request: SourceRequest, verbatim: bool
) -> dict[str, Tensor]:
    """Return the model's or the template's state dict, with darknet's values in it."""
    binding = source.binding
    if binding:
        before = binding.model.module.state_dict()
    else:
        assert source.checkpoint
        before = source.checkpoint.tensors
    if not verbatim:
        params = at_one_scale(params, source.params, before)
    # Both are by the memory of the old tensor, since a module may be registered or called twice.
    written: dict[Memory, Tensor] = {}
    first_layers: dict[Memory, Layer] = {}
    for index, found in params.items():
        layer = net.layers[index]
        own = source.params[index]
        if binding and (binding.nodes[index].altered or own.has_computed_kernel or not own.keys):
            _require_unchanged_constants(layer, found, own, request)
            continue
        if binding and (order := binding.inputs[index]) is not None:
            found = permute_inputs(found, np.argsort(order))
        for name, array in _as_theirs(layer, found, own, verbatim).items():
            old = before[own.keys[name]]
            new = torch.from_numpy(array).reshape(old.shape)
            first = first_layers.setdefault(memory(old), layer)
            if first is not layer and not new.equal(written[memory(old)]):
                raise BadInput(
                    f"{layer.place()}: layers {first.index} and {index} share the model's "
                    f"{own.keys[name]}, and the file has different values for them. The model "
                    f"needs a module for each. {_use_our_keys(request)}"
                )
            written[memory(old)] = new
    state = {key: written.get(memory(tensor), tensor) for key, tensor in before.items()}
    return state if binding else _with_neutral_implicit_layers(state)


def _require_unchanged_constants(
    layer: Layer, found: Params, own: Params, request: SourceRequest
) -> None:
    """Refuse a layer without a module of its own, unless it holds only the constants we gave it."""
    if not own.keys and not len(wrong_filters(layer, found.arrays, own)):
        return
    raise BadInput(
        f"{layer.place()}: it combines several of the model's operations, which cannot be taken "
        f"apart again. {_use_our_keys(request)}"
    )


def _use_our_keys(request: SourceRequest) -> str:
    options = {"--model": request.model, "--code": request.code, "--template": request.checkpoint}
    given = " and ".join(flag for flag, value in options.items() if value is not None)
    return f"Leave out {given} to get our own key names."


def _with_neutral_implicit_layers(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Make YOLOv7's implicit layers do nothing, since they are folded into the heads already."""
    neutral = {}
    for key, tensor in state.items():
        if is_implicit_key(key):
            neutral[key] = torch.full_like(tensor, neutral_value(key))
    return state | neutral


def _require_same_network(source: Source) -> None:
    """Refuse a model or a template that differs from the cfg.

    The weights were made for the cfg, so here it is never the cfg that has to change.
    """
    if not source.differences:
        return
    first = source.differences[0]
    fix = "The weights were made for the cfg, so make your model follow it."
    if first.cause == Cause.NORMALISATION and not source.binding:
        fix = "The new checkpoint would take RGB in 0..1, as darknet does. Feed it that."
    elif first.cause in (Cause.NORMALISATION, Cause.BN_EPS, Cause.LAYERS_SWAPPED):
        source.require_agreement()  # an option puts these right
    if not source.binding:
        fix += " Then pass --trust-cfg."
    raise BadInput(f"{first.message} {fix}")


def _epsilon_notes(source: Source) -> list[str]:
    """Name the epsilon that the variances are adjusted to. A guess among several is refused."""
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
    """Bring a layer's arrays from the file, `found`, into the form of the model's `own`."""
    if own.lift:
        found = found.lifted(-own.lift)
        own = own.lifted(-own.lift)
    if found.normalised and not own.normalised:
        found = found.fused()
    arrays = dict(found.arrays)
    if own.normalised:
        arrays["bias"] = np.zeros_like(arrays["mean"])
        if not verbatim and own.eps != DARKNET_EPS:
            arrays["variance"] = arrays["variance"] + np.float32(DARKNET_EPS - own.eps)
    for name, array in arrays.items():
        if name not in own.keys:
            is_implied = np.array_equal(array, own.arrays.get(name, 0 * array))
            problem = f"the file has a {name} here, and the model has no place for it."
            layer.require(is_implied, "", problem)
    return {name: arrays[name] for name in own.keys}
