"""The second stage: the files that the verdict is about, and the forks that can take them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from harness.causes import Cause, Difference
from harness.engines.job import Description
from harness.forks.deploying import is_tidy, renamed, training_readers, with_clean_cfg
from harness.forks.fork import Fork
from harness.forks.known import FORKS
from harness.forks.portability import Portability
from harness.forks.support import able_forks
from harness.forks.usage import Usage, with_usage
from harness.formats.bundle import Bundle, beside_users_cfg, deploy_cfg_path, whole_model
from harness.formats.network import Network
from harness.pipeline.reference import Reference
from harness.pipeline.request import Request

NOT_KEPT = "(converted)"  # in place of the path of a file that only existed during the run


@dataclass(frozen=True)
class Deployment:
    """The files that the user will run, which are the ones that the verdict is about."""

    net: Network  # what the engine is given
    cfg_path: str  # where the user has that text
    names: tuple[str, bytes] | None  # the names file's path and bytes
    bundle: Bundle | None  # what is written after a pass
    usage: Usage | None = None  # how darknet runs what is written


def plan_deployment(request: Request, reference: Reference) -> Deployment:
    """Plan the files to deploy. A model of ours also gets what darknet's commands need."""
    planned = _model_files(request, reference)
    if not planned.bundle or (reference.users_net and not request.for_training):
        return planned
    bundle, usage = with_usage(
        planned.bundle,
        renamed(planned.net, planned.cfg_path),
        reference.names.labels,
        planned.names[0] if planned.names else None,
        for_training=request.for_training,
        images=request.images,
    )
    return replace(planned, bundle=bundle, usage=usage)


def _model_files(request: Request, reference: Reference) -> Deployment:
    """Decide which cfg the verdict is about, and what is written beside the weights."""
    net = reference.source.net
    users_net = reference.users_net
    output = request.output
    letterboxed = reference.source.letterboxed
    names = reference.names.deployed
    readers = training_readers(net, request.target) if request.for_training else None

    if not users_net:  # an export, whose cfg and names are ours
        assert output
        net = with_clean_cfg(net, readers, letterboxed, reference.names.labels)
        bundle = whole_model(output, net.text, reference.names, reference.names.labels)
        if bundle.names:
            path, contents = bundle.names
            names = (str(path), contents)
        return Deployment(net, net.file, names, bundle)

    if net is users_net:  # no layer had to change, so the user's own cfg may serve
        if not output:
            return Deployment(net, net.file, names, None)
        if is_tidy(net, letterboxed):
            return Deployment(net, net.file, names, beside_users_cfg(output, net.file, None))

    net = with_clean_cfg(net, readers, letterboxed)
    if not output:
        return Deployment(net, NOT_KEPT, names, None)
    bundle = beside_users_cfg(output, users_net.file, net.text)
    return Deployment(net, str(deploy_cfg_path(output)), names, bundle)


def first_obstacle(
    found: Portability,
    net: Network,
    target: Fork | None,
    own: Description | None,
    has_fault: Callable[[Difference], bool] = lambda fault: False,
) -> Difference | None:
    """What stops a fork that the user named, or every fork. `own` is the engine that they named."""
    obstacles = dict(found.obstacles)
    if own:
        # The user's own build need not have the default build's faults.
        obstacles[own.fork] = [
            each for each in obstacles[own.fork] if each.cause != Cause.ENGINE or has_fault(each)
        ]
    for fork in (target, own.fork if own else None):
        if fork and obstacles[fork]:
            return _with_way_forward(obstacles[fork][0])
    if not all(obstacles.values()):
        return None
    nearest = (able_forks(net) or list(FORKS.values()))[0]
    first = obstacles[nearest][0]
    message = f"{first.message} No other fork runs these files as they are."
    return _with_way_forward(replace(first, message=message))


def _with_way_forward(obstacle: Difference) -> Difference:
    """Make sure that an obstacle's fix tells the user what to do next."""
    if obstacle.cause == Cause.ENGINE:
        return replace(obstacle, fix=f"{obstacle.fix} Then pass that build as --darknet PATH.")
    fix = (
        obstacle.fix
        or "Deploy on another fork, or write a cfg for this one with `export --target`."
    )
    return replace(obstacle, fix=fix)
