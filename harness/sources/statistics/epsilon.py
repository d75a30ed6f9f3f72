"""The batch-norm epsilon, which a state dict does not record."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from harness.causes import Cause, Difference
from harness.checkpoint.audit import photograph_batch
from harness.checkpoint.damping import Evidence, evidence_for
from harness.checkpoint.statistics import Bench
from harness.console import listed
from harness.detection.heads import decode
from harness.errors import BadInput
from harness.facts import Basis, Fact
from harness.formats.network import Network, smaller
from harness.formats.params import Params
from harness.reference.module import Darknet
from harness.sources.records.code_bases import possible_epsilons
from harness.sources.records.pickled import pickled_eps
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source

PYTORCH_EPS = 1e-5
COMMON = (1e-5, 1e-4, 1e-3)  # every code base that we know uses one of these
NOTICEABLE = 0.02  # a change in a score between 0 and 1
NEGLIGIBLE = 1e-4  # a change in a variance, as a share of it


@dataclass(frozen=True)
class Assumption:
    """Where the layers' epsilon came from."""

    basis: Basis
    origin: str
    rivals: tuple[float, ...] = ()  # other values that the same keys may mean
    recorded: bool = False  # by the checkpoint itself, which no statistics can outweigh


def assume_eps(source: Source, request: SourceRequest) -> Assumption:
    """Give each layer the epsilon that is most likely before the statistics are heard."""
    pickled = {
        index: pickled_eps(source.checkpoint, params.keys) if source.checkpoint else None
        for index, params in source.params.items()
        if params.normalised
    }
    if request.bn_eps and not request.trust_cfg:
        _hold_against_pickle(source, request.bn_eps, pickled)
    if source.binding:
        return _from_the_model(source, request.bn_eps, pickled)
    candidates, code_base = possible_epsilons(source)
    likeliest = candidates[0] if candidates else PYTORCH_EPS
    for index, eps in pickled.items():
        source.params[index] = replace(source.params[index], eps=request.bn_eps or eps or likeliest)
    if request.bn_eps:
        return Assumption(Basis.GIVEN, "from --bn-eps")
    if all(pickled.values()):
        return Assumption(Basis.READ, "from the pickled model", recorded=True)
    if candidates:
        basis = Basis.GUESSED if candidates[1:] else Basis.READ
        return Assumption(basis, f"as in {code_base}", candidates[1:])
    return Assumption(Basis.GUESSED, "PyTorch's default")


def _from_the_model(
    source: Source, given: float | None, pickled: Mapping[int, float | None]
) -> Assumption:
    """--bn-eps has been set in its modules. A batch norm that it calls as a function has none."""
    own = sorted({source.params[index].eps for index in pickled})
    if given and not np.allclose(own, given, atol=0):
        raise BadInput(
            f"Expected --bn-eps to be the model's own epsilon, {_listed(own)}, found {given:g}. "
            "Set it where the model calls batch_norm."
        )
    if given:
        return Assumption(Basis.GIVEN, "from --bn-eps")
    if others := [eps for i, eps in pickled.items() if eps and eps != source.params[i].eps]:
        raise BadInput(
            f"The model's batch norms lack the epsilon {min(others):g} that the checkpoint was "
            "trained with. Pass it as --bn-eps, or set it in the model."
        )
    return Assumption(Basis.READ, "from the model", recorded=all(pickled.values()))


def _hold_against_pickle(source: Source, given: float, pickled: Mapping[int, float | None]) -> None:
    for index, eps in pickled.items():
        if eps and not np.isclose(eps, given, atol=0):
            message = (
                f"{source.net.layers[index].place()}: the pickled model has the epsilon {eps:g}, "
                f"and --bn-eps says {given:g}."
            )
            fix = "Leave out --bn-eps, or insist with --trust-cfg."
            source.differences.append(Difference(Cause.BN_EPS, index, message, fix))
            return


def weigh_eps(
    source: Source,
    request: SourceRequest,
    assumed: Assumption,
    bench: Bench | None,
    scaling: Scaling,
) -> None:
    """Keep the assumed epsilon, take the one that the statistics show, or ask."""
    if not _values(source):
        return
    others = sorted({*COMMON, *assumed.rivals} - set(_values(source)))
    evidence = {}
    if bench and not assumed.recorded:
        evidence = {eps: evidence_for(bench, eps) for eps in others}
    favoured = [eps for eps in evidence if evidence[eps].is_clear]
    if favoured:
        best = max(favoured, key=lambda eps: evidence[eps].gain)
        assumed = _answer_evidence(source, request, assumed, best, evidence[best])
    elif assumed.rivals:
        open_rivals = [
            eps for eps in assumed.rivals if eps not in evidence or not evidence[eps].is_refuted
        ]
        assumed = _answer_rivals(source, assumed, open_rivals, scaling)
    source.claim(Fact.EPSILON, assumed.basis, f"{_listed(_values(source))}, {assumed.origin}")


def _answer_evidence(
    source: Source, request: SourceRequest, assumed: Assumption, best: float, evidence: Evidence
) -> Assumption:
    """The statistics clearly favour another epsilon than the assumed one."""
    current = _listed(_values(source))
    found = (
        f"the statistics of {evidence.supporters} layers fit the batch-norm epsilon {best:g} "
        f"better than {current} ({assumed.origin})."
    )
    place = source.net.layers[evidence.layer].place()
    fix = f"Pass --bn-eps {best:g}"
    if assumed.basis == Basis.GIVEN:
        if evidence.is_beyond_doubt and not request.trust_cfg:
            fix += ", or insist with --trust-cfg."
            difference = Difference(Cause.BN_EPS, evidence.layer, f"{place}: {found}", fix)
            source.differences.append(difference)
        return replace(assumed, origin=f"{assumed.origin}, though the statistics favour {best:g}")
    if best in assumed.rivals:
        source.params = _with_eps(source.params, best)
        return Assumption(Basis.READ, f"{assumed.origin}, chosen by the batch-norm statistics")
    confirm = f"--bn-eps {current}" if len(_values(source)) == 1 else "--trust-cfg"
    if request.trust_cfg and len(_values(source)) > 1:  # no one value could confirm several
        return replace(assumed, origin=f"{assumed.origin}, though the statistics favour {best:g}")
    source.questions.append(
        f"{place}: {found} {fix} if the training code had that, or else {confirm}."
    )
    return assumed


def _answer_rivals(
    source: Source, assumed: Assumption, rivals: list[float], scaling: Scaling
) -> Assumption:
    """`rivals` are the code base's other values that the statistics have not ruled out."""
    if not rivals:
        return Assumption(Basis.READ, f"{assumed.origin}, chosen by the batch-norm statistics")
    shift = max(score_shift(source.net, source.params, eps, scaling) for eps in rivals)
    effect = f"{_listed(rivals)} would move the scores by up to {shift:.2g}"
    if shift > NOTICEABLE:
        assert source.checkpoint
        values = [*_values(source), *rivals]
        source.questions.append(
            f"{source.checkpoint.path}: cannot tell the batch-norm epsilon. It is probably "
            f"{_listed(_values(source))}, {assumed.origin}, but {effect}. Look at BatchNorm2d in "
            f"the training code, and pass {' or '.join(f'--bn-eps {eps:g}' for eps in values)}."
        )
    return replace(assumed, origin=f"{assumed.origin}; {effect}")


def _values(source: Source) -> list[float]:
    return sorted({params.eps for params in source.params.values() if params.normalised})


def _listed(values: list[float]) -> str:
    return listed([f"{value:g}" for value in values])


def _with_eps(params: Mapping[int, Params], eps: float) -> dict[int, Params]:
    return {index: replace(own, eps=eps) for index, own in params.items()}


def score_shift(net: Network, params: Mapping[int, Params], eps: float, scaling: Scaling) -> float:
    """How far another epsilon would move the scores on the photographs."""
    norms = [own for own in params.values() if own.normalised]
    if all(abs(eps - own.eps) < NEGLIGIBLE * own.arrays["variance"].min() for own in norms):
        return 0.0
    net = smaller(net)
    before = Darknet(net, params)
    after = Darknet(net, _with_eps(params, eps))
    images = torch.from_numpy(scaling.apply(photograph_batch(net.shape))).split(1)
    return max(float(np.abs(_scores(before, x) - _scores(after, x)).max()) for x in images)


@torch.no_grad()
def _scores(module: Darknet, image: torch.Tensor) -> np.ndarray:
    """A detector's scores, or any other network's output as shares of its range."""
    net = module.net
    scores = []
    for layer, y in module.outputs(image):
        if layer.is_head:
            scores.append(decode(layer, y.numpy(), net.shape).scores.ravel())
        elif layer is net.output:
            scores.append(y.numpy().ravel() / max(float(y.abs().max()), 1.0))
    return np.hstack(scores)
