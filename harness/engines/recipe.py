"""Build darknet from darknet/Makefile, natively or into an image. Cached by content."""

import hashlib
import io
import os
import platform
import re
import shlex
import shutil
import tarfile
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from harness.console import progress, say
from harness.engines import cuda
from harness.engines.folders import cache, scratch
from harness.engines.job import cores
from harness.engines.local import Local
from harness.engines.settings import Settings
from harness.errors import EngineError
from harness.files import existing, sha256, shipped, write_bytes

if TYPE_CHECKING:
    from docker import DockerClient

SOURCE = "darknet 0.0.0+git20180914.61c9d02e"
RECIPE = ("Makefile", "source.sh", "tap.c", "fast.c")


def _fingerprint(*choices: object) -> str:
    contents = [shipped(f"darknet/{name}").read_bytes() for name in RECIPE]
    return hashlib.sha256(repr((contents, choices)).encode()).hexdigest()[:16]


def _follow(title: str, lines: Iterable[str]) -> str:
    """Show progress, and return the last lines."""
    last: deque[str] = deque(maxlen=8)
    with progress(title) as show:
        for line in filter(None, map(str.strip, lines)):
            last.append(line)
            show(line)
    return "\n".join(last)


def _run(title: str, *commands: list[object]) -> None:
    script = " && ".join(shlex.join(map(str, command)) for command in commands)
    with Local().start(f"({script}) 2>&1") as process:
        log = _follow(title, (line.decode(errors="replace") for line in process.stdout))
        if not process.log().endswith("status 0\n"):
            raise EngineError(f"{title} failed:\n{log}")


def _pinned_digest() -> str:
    (digest,) = re.findall(r"^SHA256=(\w+)$", shipped("darknet/source.sh").read_text(), re.M)
    return digest


def _has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and sha256(path) == digest


def _is_intact(binary: Path) -> bool:
    """A full disk or a cleaner may have damaged it since its digest was stored beside it."""
    stored = binary.with_suffix(".sha256")
    digest = stored.read_text(errors="replace") if stored.is_file() else ""
    return _has_digest(binary, digest) and os.access(binary, os.X_OK)


def source_tarball(settings: Settings) -> Path:
    """Debian's tarball, checked against its SHA-256."""
    target = cache() / "source.tar.xz"
    with FileLock(cache() / "source.lock"):
        if settings.source or not _has_digest(target, _pinned_digest()):
            given = [existing(settings.source, "darknet's source")] if settings.source else []
            partial = target.with_suffix(".partial")
            _run("Fetching darknet's source", ["sh", shipped("darknet/source.sh"), partial, *given])
            partial.replace(target)
    return target


def build_native(settings: Settings) -> Path:
    variables = [f"STOCK={int(settings.stock or settings.cuda)}", "ARCH="]
    if settings.cuda:
        variables[1] += cuda.architectures(settings.cuda_arch, detect=True)
        variables.append(f"NVCC={cuda.nvcc() or 'nvcc'}")
        variables.append(f"CUDA_PREFIXES={' '.join(map(str, cuda.wheel_prefixes()))}")
    binary = cache() / f"darknet-{_fingerprint(variables, platform.machine(), platform.libc_ver())}"
    if _is_intact(binary):
        return binary
    missing = [tool for tool in ("gcc", "make", "tar", "xz") if not shutil.which(tool)]
    if missing := missing + ["nvcc"] * (settings.cuda and not cuda.nvcc()):
        raise EngineError(
            f"Darknet cannot be built here without {' and '.join(missing)}. Install "
            f"{'the CUDA toolkit' if 'nvcc' in missing else 'gcc, make and xz'} (on Debian: apt "
            "install gcc libc6-dev make xz-utils), or start Docker or Podman."
        )
    with FileLock(cache() / "native.lock"), scratch() as folder:
        if not _is_intact(binary):
            say("Building darknet natively. This happens once.")
            partial, source = cache() / "darknet.partial", folder / "source"
            _run(
                "Building darknet",
                ["cp", *(shipped(f"darknet/{name}") for name in RECIPE), folder],
                ["mkdir", source],
                ["tar", "-xf", source_tarball(settings), "-C", source, "--strip-components=1"],
                ["env", *variables, "make", "-s", "-C", folder, f"-j{cores()}"],
                ["cp", folder / "darknet", partial],
            )
            write_bytes(binary.with_suffix(".sha256"), sha256(partial).encode())
            os.replace(partial, binary)
    return binary


def build_image(settings: Settings, client: "DockerClient") -> str:
    from harness.engines.container import FAILURES, LABEL, is_local

    dockerfile = shipped(f"docker/{'cuda' if settings.cuda else 'cpu'}.Dockerfile")
    arguments = {"BASE": settings.base_image} if settings.base_image else {}
    if settings.cuda:
        arguments |= {"DEBIAN": settings.base_image} if settings.base_image else {}
        arguments["ARCH"] = cuda.architectures(settings.cuda_arch, is_local(client))
    else:
        arguments["STOCK"] = str(int(settings.stock))
    tag = f"{LABEL}:{_fingerprint(dockerfile.read_bytes(), arguments)}"
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w", dereference=True) as tar:
        tar.add(dockerfile, "Dockerfile")
        for name in RECIPE:
            tar.add(shipped(f"darknet/{name}"), f"recipe/{name}")
        if settings.source:
            tar.add(existing(settings.source, "darknet's source"), "recipe/given.tar.xz")
    context.seek(0)
    try:
        with FileLock(cache() / "image.lock"):
            if client.api.images(tag):
                return tag
            say(f"Building darknet in the image {tag}. This happens once.")
            # apt needs a network, and some engines run without a bridge.
            bridged = any(network["Driver"] == "bridge" for network in client.api.networks())
            events = client.api.build(
                fileobj=context,
                custom_context=True,
                tag=tag,
                buildargs=arguments,
                network_mode=None if bridged else "host",
                rm=True,
                forcerm=True,
                decode=True,
            )
            texts = (e.get("stream") or e.get("error") or e.get("status", "") for e in events)
            log = _follow("Building darknet", (x for text in texts for x in text.splitlines()))
            if client.api.images(tag):
                return tag
    except Exception as error:  # a broken stream raises whatever the HTTP library likes
        log = str(error) if isinstance(error, FAILURES) else repr(error)
    raise EngineError(
        f"Building darknet's image failed:\n{log}\n"
        "Name a reachable base with --base-image, or use --engine native."
    )
