"""Choose the batch-norm epsilon, which a state dict does not record.

`assume_eps` comes first, since the audit needs an epsilon to run. `check_eps` then holds that
assumption against the statistics.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from harness.causes import Cause, Difference
from harness.checkpoint.audit import photograph_batch
from harness.checkpoint.damping import Evidence, evidence_for
from harness.checkpoint.statistics import AuditRun
from harness.console import listed
from harness.detection.heads import decode
from harness.errors import BadInput
from harness.facts import Basis, Fact
from harness.formats.network import Network, at_small_size
from harness.formats.params import Params
from harness.reference.module import Darknet
from harness.sources.exported import exported_epsilons
from harness.sources.records.code_bases import possible_epsilons
from harness.sources.records.pickled import pickled_eps
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source

PYTORCH_EPS = 1e-5
COMMON_EPSILONS = (1e-5, 1e-4, 1e-3)  # every code base that we know uses one of these
# Two judgements, of when a wrong guess is worth a question and when it is not even worth a run.
NOTICEABLE_SCORE_SHIFT = 0.02  # in a score between 0 and 1
NEGLIGIBLE_VARIANCE_SHARE = 1e-4

PickledEpsilons = Mapping[int, float | None]  # for each layer with a batch norm


@dataclass(frozen=True)
class Assumption:
    """Where the layers' epsilon came from."""

    basis: Basis
    origin: str
    alternatives: tuple[float, ...] = ()  # other values that the same code base uses
    recorded: bool = False  # by the checkpoint itself, which no statistics can outweigh


def assume_eps(source: Source, request: SourceRequest) -> Assumption:
    """Give each layer the epsilon that is most likely without the statistics, and say why."""
    pickled = {
        index: pickled_eps(source.checkpoint, params.keys) if source.checkpoint else None
        for index, params in source.params.items()
        if params.normalised
    }
    if request.bn_eps and not request.trust_cfg:
        _check_against_pickle(source, request.bn_eps, pickled)
    if source.binding:
        return _assume_the_models(source, request.bn_eps, pickled)

    candidates, code_base = possible_epsilons(source)
    likeliest = candidates[0] if candidates else PYTORCH_EPS
    for index, eps in pickled.items():
        source.params[index] = replace(source.params[index], eps=request.bn_eps or eps or likeliest)
    if request.bn_eps:
        return Assumption(Basis.GIVEN, "from --bn-eps")
    if all(pickled.values()):
        return Assumption(Basis.READ, "from the pickled model", recorded=True)
    if exported := exported_epsilons(source):
        for index in pickled:
            eps = exported.get(index, PYTORCH_EPS)
            source.params[index] = replace(source.params[index], eps=eps)
        return Assumption(Basis.READ, "from the exported cfg's comments")
    if candidates:
        alternatives = candidates[1:]
        basis = Basis.GUESSED if alternatives else Basis.READ
        return Assumption(basis, f"as in {code_base}", alternatives)
    return Assumption(Basis.GUESSED, "PyTorch's default")


def _check_against_pickle(source: Source, given: float, pickled: PickledEpsilons) -> None:
    """Record a difference at the first layer whose pickled epsilon is not that of --bn-eps."""
    for index, eps in pickled.items():
        if eps and not np.isclose(eps, given, atol=0):
            message = (
                f"{source.net.layers[index].place()}: the pickled model has the epsilon {eps:g}, "
                f"and --bn-eps says {given:g}."
            )
            fix = "Leave out --bn-eps, or insist with --trust-cfg."
            source.differences.append(Difference(Cause.BN_EPS, index, message, fix))
            return


def _assume_the_models(source: Source, given: float | None, pickled: PickledEpsilons) -> Assumption:
    """Keep a traced model's epsilons, unless --bn-eps or the checkpoint contradicts them."""
    if given:
        # It has been set in the model's modules, but cannot be set in a call of F.batch_norm.
        if not np.allclose(_epsilons(source), given, atol=0):
            raise BadInput(
                "Expected --bn-eps to be the model's own epsilon, "
                f"{_listed(_epsilons(source))}, found {given:g}. "
                "Set it where the model calls batch_norm."
            )
        return Assumption(Basis.GIVEN, "from --bn-eps")
    if lacking := [
        eps for index, eps in pickled.items() if eps and eps != source.params[index].eps
    ]:
        raise BadInput(
            f"The model's batch norms lack the epsilon {min(lacking):g} that the checkpoint was "
            "trained with. Pass it as --bn-eps, or set it in the model."
        )
    return Assumption(Basis.READ, "from the model", recorded=all(pickled.values()))


def check_eps(
    source: Source,
    request: SourceRequest,
    assumed: Assumption,
    run: AuditRun | None,
    scaling: Scaling,
) -> None:
    """Keep the assumed epsilon, take the one that the statistics show, or ask. Then claim it."""
    if not _epsilons(source):
        return
    evidence = {}
    if run and not assumed.recorded and not _has_frozen_norms(source):
        others = {*COMMON_EPSILONS, *assumed.alternatives} - set(_epsilons(source))
        evidence = {eps: evidence_for(run, eps) for eps in sorted(others)}
    if favoured := [eps for eps in evidence if evidence[eps].is_clear]:
        best = max(favoured, key=lambda eps: evidence[eps].gain)
        assumed = _act_on_evidence(source, request, assumed, best, evidence[best])
    elif assumed.alternatives:
        refuted = {eps for eps in evidence if evidence[eps].is_refuted}
        remaining = [eps for eps in assumed.alternatives if eps not in refuted]
        assumed = _act_on_alternatives(source, assumed, remaining, scaling)
    source.claim(Fact.EPSILON, assumed.basis, f"{_listed(_epsilons(source))}, {assumed.origin}")


def _has_frozen_norms(source: Source) -> bool:
    """Say whether the module has batch norms of a class that never updates its statistics.

    The kernels were trained on after those were gathered, which looks like another epsilon.
    """
    parts = source.binding.model.module.modules() if source.binding else []
    return any(
        hasattr(part, "running_var") and not hasattr(part, "track_running_stats") for part in parts
    )


def _act_on_evidence(
    source: Source, request: SourceRequest, assumed: Assumption, best: float, evidence: Evidence
) -> Assumption:
    """Take, ask about or note an epsilon that the statistics favour over the assumed one."""
    current = _listed(_epsilons(source))
    layer = source.net.layers[min(evidence.supporters)]
    message = (
        f"{layer.place()}: the statistics of {len(evidence.supporters)} layers fit the batch-norm "
        f"epsilon {best:g} better than {current} ({assumed.origin})."
    )
    doubted = replace(assumed, origin=f"{assumed.origin}, though the statistics favour {best:g}")
    if assumed.basis == Basis.GIVEN:
        if evidence.is_beyond_doubt and not request.trust_cfg:
            fix = f"Pass --bn-eps {best:g}, or insist with --trust-cfg."
            source.differences.append(Difference(Cause.BN_EPS, layer.index, message, fix))
        return doubted
    if best in assumed.alternatives:
        source.params = _with_eps(source.params, best)
        return _chosen_by_statistics(assumed)

    has_several = len(_epsilons(source)) > 1  # then no one value of --bn-eps can confirm them
    if has_several and request.trust_cfg:
        return doubted
    confirmation = "--trust-cfg" if has_several else f"--bn-eps {current}"
    source.questions.append(
        f"{message} Pass --bn-eps {best:g} if the training code had that, or else {confirmation}."
    )
    return assumed


def _act_on_alternatives(
    source: Source, assumed: Assumption, remaining: list[float], scaling: Scaling
) -> Assumption:
    """Ask about the code base's values that are not ruled out, if they would change the scores."""
    if not remaining:
        return _chosen_by_statistics(assumed)
    shift = max(_score_shift(source.net, source.params, eps, scaling) for eps in remaining)
    effect = f"{_listed(remaining)} would move the scores by up to {shift:.2g}"
    if shift > NOTICEABLE_SCORE_SHIFT:
        assert source.checkpoint
        options = " or ".join(f"--bn-eps {eps:g}" for eps in [*_epsilons(source), *remaining])
        source.questions.append(
            f"{source.checkpoint.path}: cannot tell the batch-norm epsilon. It is probably "
            f"{_listed(_epsilons(source))}, {assumed.origin}, but {effect}. Look at BatchNorm2d in "
            f"the training code, and pass {options}."
        )
    return replace(assumed, origin=f"{assumed.origin}; {effect}")


def _chosen_by_statistics(assumed: Assumption) -> Assumption:
    return Assumption(Basis.READ, f"{assumed.origin}, chosen by the batch-norm statistics")


def _epsilons(source: Source) -> list[float]:
    """Return the distinct values that the batch norms have now."""
    return sorted({params.eps for params in source.params.values() if params.normalised})


def _listed(values: list[float]) -> str:
    return listed([f"{value:g}" for value in values])


def _with_eps(params: Mapping[int, Params], eps: float) -> dict[int, Params]:
    return {index: replace(own, eps=eps) for index, own in params.items()}


def _score_shift(net: Network, params: Mapping[int, Params], eps: float, scaling: Scaling) -> float:
    """Return the most that another epsilon would move a score on the photographs."""
    if all(_is_negligible(own, eps) for own in params.values() if own.normalised):
        return 0.0
    net = at_small_size(net)
    before = Darknet(net, params)
    after = Darknet(net, _with_eps(params, eps))
    images = torch.from_numpy(scaling.apply(photograph_batch(net.shape))).split(1)
    shifts = [np.abs(_scores(before, image) - _scores(after, image)).max() for image in images]
    return float(max(shifts))


def _is_negligible(params: Params, other_eps: float) -> bool:
    smallest_variance = params.arrays["variance"].min()
    return bool(abs(other_eps - params.eps) < NEGLIGIBLE_VARIANCE_SHARE * smallest_variance)


@torch.no_grad()
def _scores(module: Darknet, image: torch.Tensor) -> np.ndarray:
    """Return a detector's scores, or any other network's output as shares of its range."""
    net = module.net
    scores = []
    for layer, output in module.outputs(image):
        if layer.is_head:
            scores.append(decode(layer, output.numpy(), net.shape).scores.ravel())
        elif layer is net.output:
            scores.append(output.numpy().ravel() / max(float(output.abs().max()), 1.0))
    return np.hstack(scores)
