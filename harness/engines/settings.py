"""The options that choose an engine. Each falls back on a DARKNET_HARNESS_* variable."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from harness.errors import BadInput, inapplicable, one_of

ENGINES = ("auto", "docker", "native", "opencv")
_WAYS_TO_NAME_AN_ENGINE = {"engine", "darknet", "image"}
_LONGEST_TIMEOUT = 1e6  # seconds; eleven days
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True)
_SWITCH |= dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True)
class Settings:
    """Which engine to use and how to build it. An empty text means that none was given."""

    engine: str = "auto"
    cuda: bool = False
    cuda_arch: str = ""
    darknet: str = ""
    image: str = ""
    stock: bool = False
    source: str = ""
    base_image: str = ""
    timeout: float = 600.0

    @property
    def names_a_fork(self) -> bool:
        """Whether the user chose what they deploy on, and not just where we build the original."""
        return bool(self.darknet or self.image) or self.engine == "opencv"


def read_settings(options: Mapping[str, Any]) -> Settings:
    """Return the settings of a call. `options` has None for each field that was not given."""
    given = {name: value for name, value in options.items() if value is not None}
    values = _from_the_environment(given)
    for field in fields(Settings):
        if field.name in given:
            kind: type = type(field.default)  # which turns a path into text, for example
            values[field.name] = kind(given[field.name])
    values["engine"] = values.get("engine", "auto").lower()
    settings = Settings(**values)
    one_of("the engine", settings.engine, ENGINES)
    if not re.fullmatch(r"[0-9a-z_., ]*", settings.cuda_arch):
        raise BadInput(f"Expected --cuda-arch such as 86,90, found {settings.cuda_arch!r}.")
    if not 0 < settings.timeout < _LONGEST_TIMEOUT:
        raise BadInput(f"Expected a timeout in seconds above 0, found {settings.timeout}.")
    _refuse_inapplicable(settings, given)
    return settings


def _from_the_environment(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that variables supply, and that the call does not overrule."""
    overruled = set(given)
    if overruled & _WAYS_TO_NAME_AN_ENGINE:  # by whichever option, the call's engine wins
        overruled |= _WAYS_TO_NAME_AN_ENGINE
    values = {}
    for field in fields(Settings):
        variable = f"DARKNET_HARNESS_{field.name.upper()}"
        text = os.environ.get(variable, "").strip()
        if text and field.name not in overruled:
            values[field.name] = _parse(variable, text, field.default)
    return values


def _refuse_inapplicable(settings: Settings, given: Mapping[str, Any]) -> None:
    """Refuse options that this engine ignores. Variables are let be, as they serve many calls."""

    def among(*names: str) -> dict[str, Any]:
        return {name: given.get(name) or None for name in names}

    if settings.names_a_fork:
        options = among("stock", "source", "base_image", "cuda_arch")
        inapplicable("we do not build this engine", **options)
    if settings.engine == "native":
        inapplicable("a native build uses no image", **among("base_image"))
    if not settings.cuda:
        inapplicable("it applies only with --cuda", **among("cuda_arch"))


def _parse(variable: str, text: str, default: object) -> Any:
    """Read a variable as the type of its setting's default."""
    try:
        if isinstance(default, bool):
            return _SWITCH[text.lower()]
        return float(text) if isinstance(default, float) else text
    except (KeyError, ValueError):
        wanted = "1 or 0" if isinstance(default, bool) else "a number"
        raise BadInput(f"{variable}: expected {wanted}, found {text!r}.") from None
