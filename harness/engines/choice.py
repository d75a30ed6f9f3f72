"""Choose an engine that computes all of a network, and build it."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from harness.engines import cuda, recipe
from harness.engines.job import Description, Engine
from harness.engines.local import Local
from harness.engines.settings import Settings
from harness.engines.tapped import Tapped, wheel_blas
from harness.errors import BadInput, EngineError
from harness.forks.fork import Fork
from harness.forks.known import ALEXEYAB, HANK, OPENCV, ORIGINAL
from harness.forks.support import able_forks, misreadings
from harness.formats.network import Network

if TYPE_CHECKING:
    from docker import DockerClient


class Unsupported(BadInput):
    """The engine would ignore or misread part of the network."""


def named_engine(settings: Settings) -> Engine | None:
    """The engine that the user deploys on, if they named one."""
    if settings.darknet or settings.image:
        return _open_external(settings)
    if settings.engine != "opencv":
        return None
    from harness.engines.opencv import OpenCV

    if settings.cuda:
        raise EngineError("OpenCV runs on the CPU here. Leave out --cuda or --engine opencv.")
    return OpenCV()


def choose_engine(
    settings: Settings, net: Network, target: Fork | None = None, diagnose: bool = False
) -> Engine:
    """Our build of the original, or OpenCV where that is the target or the original cannot do.

    With `diagnose`, a fault of the original's that has a name and a fix is run, to show it.
    """
    from harness.engines import opencv

    may_use_opencv = settings.engine == "auto" and not settings.cuda and opencv.available()
    if may_use_opencv and not misreadings(net, OPENCV):
        if target == OPENCV:
            return opencv.OpenCV()
        if wrong := misreadings(net, ORIGINAL):
            reader = opencv.OpenCV()
            reader.about = replace(reader.about, notes=(f"Ran in OpenCV. {wrong[0].message}",))
            return reader
    _require_original(net, diagnose)
    return build(settings, to_run=True)


def _require_original(net: Network, diagnose: bool) -> None:
    from harness.engines.opencv import INSTALL, available

    wrong = [problem for problem in misreadings(net, ORIGINAL) if not (diagnose and problem.fix)]
    if not wrong:
        return
    able = able_forks(net)
    ways = []
    if forks := [other.title for other in (ALEXEYAB, HANK) if other in able]:
        ways.append(f"--darknet PATH with {' or '.join(forks)}")
    if OPENCV in able:
        ways.append("--engine opencv" + ("" if available() else f", after {INSTALL}"))
    advice = f"Check it with {', or '.join(ways)}." if ways else "No known darknet runs all of it."
    raise Unsupported(f"{wrong[0]} {advice}")


def _open_external(settings: Settings) -> Engine:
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
    """Our own darknet: in a container when an engine answers, and otherwise natively."""
    client, notes = _container_engine(settings)
    blas = "libopenblas.so.0" if client else wheel_blas()
    arithmetic = "OpenBLAS" if blas and not settings.stock else "its own arithmetic"
    if settings.cuda:
        arithmetic = "CUDA"
    elif not blas and not settings.stock:
        notes += ("Darknet is many times faster after `pip install scipy-openblas32`.",)
    about = Description(
        "native", ORIGINAL, f"{recipe.SOURCE} with {arithmetic}", settings.cuda, notes
    )
    if client is None:
        if settings.cuda and to_run:
            cuda.capability()
        binary = recipe.build_native(settings)
        about = replace(about, build=f"{about.build}, {binary}")
        return Tapped(about, Local(), str(binary), blas)
    from harness.engines.container import Container, is_local

    if settings.cuda and to_run and is_local(client):
        cuda.capability()
    tag = recipe.build_image(settings, client)
    about = replace(about, name="docker", build=f"{about.build}, image {tag}")
    host = Container(client, tag, settings.cuda, is_local(client) and sys.platform == "linux")
    return Tapped(about, host, "darknet", blas)


def _container_engine(settings: Settings) -> "tuple[DockerClient | None, tuple[str, ...]]":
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
