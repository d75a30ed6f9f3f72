"""The options that choose an engine. Each falls back on a DARKNET_HARNESS_* variable."""

import os
import re
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from harness.errors import BadInput, one_of, only_keywords_of
from harness.files import StrPath

ENGINES = ("auto", "docker", "native", "opencv")
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True)
_SWITCH |= dict.fromkeys(("0", "false", "no", "off"), False)


class EngineOptions(TypedDict, total=False):
    engine: str | None  # one of ENGINES
    cuda: bool | None
    cuda_arch: str | None  # compute capabilities, such as "86,90"
    darknet: StrPath | None  # the user's own binary
    image: str | None  # the user's own container image
    stock: bool | None  # darknet's own matrix product
    source: StrPath | None  # Debian's tarball, where apt cannot fetch it
    base_image: str | None
    timeout: float | None  # seconds that an engine may stay silent


@dataclass(frozen=True)
class Settings:
    engine: str = "auto"
    cuda: bool = False
    cuda_arch: str = ""
    darknet: str = ""
    image: str = ""
    stock: bool = False
    source: str = ""
    base_image: str = ""
    timeout: float = 600.0


def settle(options: EngineOptions) -> Settings:
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    only_keywords_of(EngineOptions, options)
    # An engine named in the call beats one named in the environment, by whichever option.
    rivals = {"engine", "darknet", "image"}
    values = {}
    for field in fields(Settings):
        variable = f"DARKNET_HARNESS_{field.name.upper()}"
        if field.name in given:
            values[field.name] = type(field.default)(given[field.name])  # type: ignore[misc]
        elif (text := os.environ.get(variable, "").strip()) and not (
            field.name in rivals and rivals & given.keys()
        ):
            values[field.name] = _parse(variable, text, field.default)
    settings = Settings(**values | {"engine": values.get("engine", "auto").lower()})
    one_of("the engine", settings.engine, ENGINES)
    if not re.fullmatch(r"[0-9a-z_., ]*", settings.cuda_arch):
        raise BadInput(f"Expected --cuda-arch such as 86,90, found {settings.cuda_arch!r}.")
    if not 0 < settings.timeout < 1e6:
        raise BadInput(f"Expected a timeout in seconds above 0, found {settings.timeout}.")
    return settings


def _parse(variable: str, text: str, default: object) -> Any:
    try:
        if isinstance(default, bool):
            return _SWITCH[text.lower()]
        return float(text) if isinstance(default, float) else text
    except (KeyError, ValueError):
        wanted = "1 or 0" if isinstance(default, bool) else "a number"
        raise BadInput(f"{variable}: expected {wanted}, found {text!r}.") from None
