"""The command that validates an export which no engine ran."""

import os
import shlex
from typing import Any

from harness.forks.known import OPENCV, ORIGINAL
from harness.forks.support import able_forks
from harness.forks.usage import as_argument
from harness.pipeline.deployment import Deployment
from harness.pipeline.request import Request
from harness.sources.drafted import Draft
from harness.verify.compare import TOLERANCE

_OWN_DARKNET = '--darknet "$(command -v darknet)"'


def how_to_check(request: Request, deployment: Deployment) -> str:
    """The end of a sentence: a shell command or, for a module that only Python has, a call."""
    options = _options(request, deployment)
    checkpoint = request.reference.checkpoint
    needs_own_darknet = not {ORIGINAL, OPENCV} & set(able_forks(deployment.net))
    if not isinstance(options.get("model", ""), str):
        arguments = [repr(os.fspath(checkpoint))] if checkpoint else []
        arguments += [
            f"{key}={'model' if key == 'model' else repr(x)}" for key, x in options.items()
        ]
        if needs_own_darknet:
            arguments.append('darknet=shutil.which("darknet")')
        return f"this with your model: harness.check({', '.join(arguments)})"
    words = ["darknet-harness", "check"]
    if checkpoint:
        words.append(as_argument(checkpoint))
    for name, value in options.items():
        words += _words(name, value)
    command = shlex.join(words)
    return f"this: {command} {_OWN_DARKNET}" if needs_own_darknet else f"this: {command}"


def _options(request: Request, deployment: Deployment) -> dict[str, Any]:
    """The keywords of `check` that were given. The cfg holds what --anchors and its like said."""
    source = request.reference
    draft = request.cfg if isinstance(request.cfg, Draft) else Draft("")
    options = {
        "cfg": deployment.cfg_path,
        "weights": request.output,
        "names": request.names,
        "target": draft.target,
        "model": draft.model_option or source.model,
        "code": source.code,
        "entry": source.entry,
        "bn_eps": source.bn_eps,
        "mean": source.mean or None,
        "std": source.std or None,
        "bgr": source.bgr,
        "trust_cfg": source.trust_cfg or None,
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
    flag = "--" + name.replace("_", "-")
    if isinstance(value, bool):
        return [flag if value else "--rgb"]  # only `bgr` is ever False
    if isinstance(value, tuple):
        return [flag, ",".join(map(str, value))]
    values = value if isinstance(value, list) else [value]
    return [word for each in values for word in (flag, str(each))]
