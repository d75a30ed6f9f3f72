"""Choose an engine that computes all of a network, and build it."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from harness.engines import cuda, recipe
from harness.engines.job import Description, Engine
from harness.engines.local import Local
from harness.engines.settings import Settings
from harness.engines.tapped import Tapped, wheel_blas
from harness.engines.tarball import BadSource
from harness.errors import BadInput, EngineError
from harness.forks.fork import Fork
from harness.forks.known import ALEXEYAB, HANK, OPENCV, ORIGINAL
from harness.forks.support import able_forks, misreadings
from harness.formats.network import Network

if TYPE_CHECKING:
    from docker import DockerClient

E = TypeVar("E", bound=Engine)


class Unsupported(BadInput):
    """The engine would ignore or misread part of the network."""


def named_engine(settings: Settings) -> Engine | None:
    """The engine that the user deploys on, if they named one."""
    if settings.darknet or settings.image:
        return _open_external(settings)
    return open_opencv(settings) if settings.engine == "opencv" else None


def open_opencv(settings: Settings, *notes: str) -> Engine:
    """Open the OpenCV engine. `notes` go into the verdict."""
    from harness.engines.opencv import OpenCV

    if settings.cuda:
        raise EngineError("OpenCV runs on the CPU here. Leave out --cuda or --engine opencv.")
    return OpenCV(notes)


def choose_engine(
    settings: Settings, net: Network, target: Fork | None = None, diagnose: bool = False
) -> Engine:
    """Our build of the original, or OpenCV where that is the target or the original cannot do.

    With `diagnose`, a fault of the original's that has a name and a fix is run, to show it.
    """
    if settings.engine != "auto" or settings.cuda or misreadings(net, OPENCV):
        return _original(settings, net, diagnose)
    wrong = misreadings(net, ORIGINAL)
    if wrong or target == OPENCV:
        notes = [] if target == OPENCV else [f"Ran in OpenCV. {wrong[0].message}"]
        return _first_that_opens(
            lambda: open_opencv(settings, *notes),
            lambda why: _original(settings, net, diagnose, f"OpenCV did not run. {why}"),
        )
    return _first_that_opens(
        lambda: _original(settings, net, diagnose),
        lambda why: open_opencv(settings, f"Ran in OpenCV, since darknet is not built. {why}"),
    )


def _first_that_opens(preferred: Callable[[], E], other: Callable[[str], E]) -> E:
    """Open the preferred engine or else the other, which is told why it is needed.

    If that fails too, the error gives both reasons.
    """
    try:
        return preferred()
    except BadSource:
        raise
    except EngineError as error:
        why = str(error)
    try:
        return other(why)
    except Unsupported:  # its advice would be the engine that has just failed
        raise EngineError(why) from None
    except EngineError as error:
        raise type(error)(f"{why}\nNor did the next choice work. {error}") from None


def _original(settings: Settings, net: Network, diagnose: bool, *notes: str) -> Engine:
    """Build the original darknet, once it is clear that it can run the network."""
    _require_original(net, diagnose)
    engine = build(settings, to_run=True)
    engine.about = replace(engine.about, notes=notes + engine.about.notes)
    return engine


def _require_original(net: Network, diagnose: bool) -> None:
    """Refuse a network that the original misreads, and name the engines that can run it."""
    wrong = misreadings(net, ORIGINAL)
    if diagnose:
        wrong = [problem for problem in wrong if not problem.fix]
    if not wrong:
        return
    able = able_forks(net)
    ways = []
    if forks := [other.title for other in (ALEXEYAB, HANK) if other in able]:
        ways.append(f"--darknet PATH with {' or '.join(forks)}")
    if OPENCV in able:
        ways.append("--engine opencv")
    advice = f"Check it with {', or '.join(ways)}." if ways else "No known darknet runs all of it."
    raise Unsupported(f"{wrong[0]} {advice}")


def _open_external(settings: Settings) -> Engine:
    """Open the darknet that the user named with --darknet or --image."""
    from harness.engines.external import open_external

    if settings.engine not in ("auto", "docker" if settings.image else "native"):
        raise BadInput(f"--engine {settings.engine} contradicts --darknet or --image. Give one.")
    if not settings.image:
        engine = open_external(Local(), settings.darknet)
    else:
        from harness.engines.container import Container, connect

        host = Container(connect(), settings.image, settings.cuda)
        engine = open_external(host, settings.darknet or "darknet", settings.image)
    if settings.cuda and not engine.about.cuda:
        raise EngineError(f"{engine.binary} shows no sign of using a GPU. Leave out --cuda.")
    return engine


def build(settings: Settings, to_run: bool = False) -> Tapped:
    """Build our own darknet: in a container when one can be built, and otherwise natively."""
    client, notes = _container_engine(settings)
    if client is None:
        return _native(settings, to_run, *notes)
    from harness.engines.container import is_local

    if settings.cuda and to_run and is_local(client):
        cuda.capability()
    if settings.engine == "docker":
        return _in_container(settings, client)
    return _first_that_opens(
        lambda: _in_container(settings, client),
        lambda why: _native(settings, to_run, f"Darknet was built natively. {why}"),
    )


def _native(settings: Settings, to_run: bool, *notes: str) -> Tapped:
    """Build darknet on this machine. `to_run` first makes sure of the GPU, if one is wanted."""
    if settings.cuda and to_run:
        cuda.capability()
    binary = recipe.build_native(settings)
    blas = wheel_blas()
    if not (blas or settings.stock or settings.cuda):
        notes += ("Darknet is many times faster after `pip install scipy-openblas32`.",)
    made = f"{_recipe_name(settings, blas)}, {binary}"
    about = Description("native", ORIGINAL, made, settings.cuda, notes)
    return Tapped(about, Local(), str(binary), blas)


def _in_container(settings: Settings, client: "DockerClient") -> Tapped:
    """Return the original darknet in a container, whose image is built if need be."""
    from harness.engines.container import Container, is_local

    tag = recipe.build_image(settings, client)
    blas = "libopenblas.so.0"
    made = f"{_recipe_name(settings, blas)}, image {tag}"
    about = Description("docker", ORIGINAL, made, settings.cuda)
    may_share = is_local(client) and sys.platform == "linux"
    host = Container(client, tag, settings.cuda, may_share)
    return Tapped(about, host, "darknet", blas)


def _recipe_name(settings: Settings, blas: str) -> str:
    if settings.cuda:
        return f"{recipe.SOURCE} with CUDA"
    arithmetic = "OpenBLAS" if blas and not settings.stock else "its own arithmetic"
    return f"{recipe.SOURCE} with {arithmetic}"


def _container_engine(settings: Settings) -> "tuple[DockerClient | None, tuple[str, ...]]":
    """Return the container engine to use. Without one, return notes that say why."""
    if settings.engine == "native":
        return None, ()
    from harness.engines.container import connect, is_local

    if settings.engine == "docker":
        return connect(), ()
    try:
        client = connect()
    except EngineError:
        return None, ("No container engine answered, so darknet was built natively.",)
    if settings.cuda and is_local(client) and "nvidia" not in client.info().get("Runtimes", {}):
        return None, ("The container engine has no NVIDIA runtime, so darknet was built natively.",)
    return client, ()
