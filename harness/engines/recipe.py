"""Build darknet from darknet/Makefile, natively or into an image. Cached by content."""

import hashlib
import io
import os
import platform
import shutil
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from harness.console import follow, listed, say
from harness.engines import cuda
from harness.engines.folders import cache, scratch
from harness.engines.job import cores
from harness.engines.local import run_commands
from harness.engines.settings import Settings
from harness.engines.tarball import source_tarball
from harness.errors import EngineError, HarnessError
from harness.files import sha256, shipped, write_bytes

if TYPE_CHECKING:
    from docker import DockerClient

SOURCE = "darknet 0.0.0+git20180914.61c9d02e"
RECIPE = ("Makefile", "source.sh", "tap.c", "fast.c")


def _fingerprint(*choices: object) -> str:
    """Return a name that changes whenever the recipe or one of the choices does."""
    contents = [shipped(f"darknet/{name}").read_bytes() for name in RECIPE]
    return hashlib.sha256(repr((contents, choices)).encode()).hexdigest()[:16]


def _is_intact(binary: Path) -> bool:
    """Whether a cached binary still has its digest. A full disk or a cleaner may damage it."""
    stored = binary.with_suffix(".sha256")
    digest = stored.read_text(errors="replace") if stored.is_file() else ""
    return binary.is_file() and sha256(binary) == digest and os.access(binary, os.X_OK)


def make_variables(settings: Settings) -> list[str]:
    """Return the Makefile's variables for a native build."""
    if not settings.cuda:
        return [f"STOCK={int(settings.stock)}", "ARCH="]
    nvcc = cuda.nvcc() or "nvcc"
    return [
        "STOCK=1",
        f"ARCH={cuda.architectures(settings.cuda_arch, detect=True)}",
        f"NVCC={nvcc}",
        f"CUDA_WHEELS={' '.join(map(str, cuda.matching_wheels(nvcc)))}",
    ]


def _require_tools(settings: Settings) -> None:
    """Refuse to build darknet on a machine that lacks a program that the build needs."""
    if missing := [tool for tool in ("gcc", "make", "tar", "xz") if not shutil.which(tool)]:
        raise EngineError(
            f"Darknet cannot be built here without {' and '.join(missing)}. Install gcc, make and "
            "xz (on Debian: apt install gcc libc6-dev make xz-utils), or start Docker or Podman."
        )
    if settings.cuda and not cuda.nvcc():
        raise EngineError(
            "Darknet cannot be built here without nvcc. Install the CUDA toolkit, or start Docker "
            "or Podman."
        )


def build_native(settings: Settings) -> Path:
    """Return the path of our darknet on this machine, building it if the cache lacks it."""
    if sys.platform != "linux":
        raise EngineError(
            "A native build of darknet needs Linux, since it links with GNU ld's --wrap. Start "
            "Docker or Podman, or on Windows use WSL."
        )
    variables = make_variables(settings)
    binary = cache() / f"darknet-{_fingerprint(variables, platform.machine(), platform.libc_ver())}"
    if _is_intact(binary):
        return binary
    _require_tools(settings)
    with FileLock(cache() / "native.lock"), scratch() as folder:
        if not _is_intact(binary):
            tarball = source_tarball(settings)
            say("Building darknet natively. This happens once.")
            partial = cache() / "darknet.partial"
            source = folder / "source"
            run_commands(
                "Building darknet",
                ["cp", *(shipped(f"darknet/{name}") for name in RECIPE), folder],
                ["mkdir", source],
                ["tar", "-xf", tarball, "-C", source, "--strip-components=1"],
                ["env", *variables, "make", "-s", "-C", folder, f"-j{cores()}"],
                ["cp", folder / "darknet", partial],
            )
            write_bytes(binary.with_suffix(".sha256"), sha256(partial).encode())
            os.replace(partial, binary)
    return binary


def _build_arguments(settings: Settings, is_local: bool) -> dict[str, str]:
    """Return the Dockerfile's arguments. Only a local engine uses this machine's GPU."""
    arguments = {"BASE": settings.base_image} if settings.base_image else {}
    if not settings.cuda:
        return arguments | {"STOCK": str(int(settings.stock))}
    return arguments | {"ARCH": cuda.architectures(settings.cuda_arch, is_local)}


def _build_context(settings: Settings, dockerfile: Path) -> io.BytesIO:
    """Return a tar file of all that the image is built from."""
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w", dereference=True) as tar:
        tar.add(dockerfile, "Dockerfile")
        for name in RECIPE:
            tar.add(shipped(f"darknet/{name}"), f"recipe/{name}")
        if settings.source:
            tar.add(source_tarball(settings), "recipe/given.tar.xz")
    context.seek(0)
    return context


def build_image(settings: Settings, client: "DockerClient") -> str:
    """Return the tag of our darknet's image, building it if the engine lacks it."""
    from harness.engines.container import FAILURES, LABEL, is_local
    from harness.engines.credentials import skip_broken_helpers

    dockerfile = shipped(f"docker/{'cuda' if settings.cuda else 'cpu'}.Dockerfile")
    arguments = _build_arguments(settings, is_local(client))
    tag = f"{LABEL}:{_fingerprint(dockerfile.read_bytes(), arguments)}"
    if settings.cuda and settings.base_image and settings.source:
        arguments["SOURCE_BASE"] = settings.base_image  # nothing to fetch, so pull no Debian
    broken_helpers = skip_broken_helpers(client)
    try:
        with FileLock(cache() / "image.lock"):
            if client.api.images(tag):
                return tag
            context = _build_context(settings, dockerfile)
            say(f"Building darknet in the image {tag}. This happens once.")
            log = follow("Building darknet", _build_lines(client, context, tag, arguments))
            if client.api.images(tag):
                return tag
    except HarnessError:
        raise
    except Exception as error:  # a broken stream raises whatever the HTTP library likes
        log = str(error) if isinstance(error, FAILURES) else repr(error)
    raise EngineError(f"Building darknet's image failed:\n{log}\n{_image_advice(broken_helpers)}")


def _build_lines(
    client: "DockerClient", context: io.BytesIO, tag: str, arguments: dict[str, str]
) -> Iterator[str]:
    """Build the image, and yield the lines of the build's log."""
    # apt needs a network, and some engines run without a bridge.
    is_bridged = any(network["Driver"] == "bridge" for network in client.api.networks())
    events = client.api.build(
        fileobj=context,
        custom_context=True,
        tag=tag,
        buildargs=arguments,
        network_mode=None if is_bridged else "host",
        rm=True,
        forcerm=True,
        decode=True,
    )
    for event in events:
        text = event.get("stream") or event.get("error") or event.get("status", "")
        yield from text.splitlines()


def _image_advice(broken_helpers: list[str]) -> str:
    """Return what to try when the container's image cannot be built."""
    advice = (
        "If the base image cannot be pulled, name another with --base-image. If the source cannot "
        "be fetched, pass --source. Or use --engine native."
    )
    if not broken_helpers:
        return advice
    return (
        f"{advice} If the base needs a login, repair {listed(broken_helpers)}, which Docker's "
        "config.json names and which does not work."
    )
