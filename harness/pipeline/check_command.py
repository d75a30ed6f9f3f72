"""The command that validates an export which no engine ran."""

import os
import shlex
from typing import Any

from harness.files import StrPath
from harness.forks.known import OPENCV, ORIGINAL
from harness.forks.support import able_forks
from harness.forks.usage import as_argument
from harness.pipeline.deployment import Deployment
from harness.pipeline.request import Request
from harness.sources.drafted import Draft
from harness.verify.compare import TOLERANCE

_OWN_DARKNET = '--darknet "$(command -v darknet)"'


def how_to_check(request: Request, deployment: Deployment) -> str:
    """Return the end of a sentence: a shell command or, for a module in memory, a Python call."""
    options = _options(request, deployment)
    checkpoint = request.reference.checkpoint
    needs_own_darknet = not {ORIGINAL, OPENCV} & set(able_forks(deployment.net))
    if isinstance(options.get("model", ""), str):
        return f"this: {_command(checkpoint, options, needs_own_darknet)}"
    return f"this with your model: {_call(checkpoint, options, needs_own_darknet)}"


def _command(checkpoint: StrPath | None, options: dict[str, Any], needs_own_darknet: bool) -> str:
    words = ["darknet-harness", "check"]
    if checkpoint:
        words.append(as_argument(checkpoint))
    for name, value in options.items():
        words += _words(name, value)
    command = shlex.join(words)
    return f"{command} {_OWN_DARKNET}" if needs_own_darknet else command


def _call(checkpoint: StrPath | None, options: dict[str, Any], needs_own_darknet: bool) -> str:
    arguments = [repr(os.fspath(checkpoint))] if checkpoint else []
    for name, value in options.items():
        arguments.append("model=model" if name == "model" else f"{name}={value!r}")
    if needs_own_darknet:
        arguments.append('darknet=shutil.which("darknet")')
    return f"harness.check({', '.join(arguments)})"


def _options(request: Request, deployment: Deployment) -> dict[str, Any]:
    """The keywords of `check` that were given. The cfg holds what --anchors and its like said."""
    given = request.reference
    draft = request.cfg if isinstance(request.cfg, Draft) else Draft("")
    options = {
        "cfg": deployment.cfg_path,
        "weights": request.output,
        "names": request.names,
        "target": draft.target,
        "model": draft.model_option or given.model,
        "code": given.code,
        "entry": given.entry,
        "bn_eps": given.bn_eps,
        "mean": given.mean or None,
        "std": given.std or None,
        "bgr": given.bgr,
        "trust_cfg": given.trust_cfg or None,
        "untrained": request.untrained or None,
        "images": [os.fspath(path) for path in request.images] or None,
        "tolerance": None if request.tolerance == TOLERANCE else request.tolerance,
    }
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
        if value is not None
    }


def _words(name: str, value: Any) -> list[str]:
    """Return one keyword as the command line takes it."""
    flag = "--" + name.replace("_", "-")
    if isinstance(value, bool):
        return [flag if value else "--rgb"]  # only `bgr` is ever False
    if isinstance(value, tuple):
        return [flag, ",".join(map(str, value))]
    values = value if isinstance(value, list) else [value]
    return [word for each in values for word in (flag, str(each))]
