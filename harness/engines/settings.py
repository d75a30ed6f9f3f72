"""The options that choose an engine. Each falls back on a DARKNET_HARNESS_* variable."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from harness.errors import BadInput, inapplicable, one_of

ENGINES = ("auto", "docker", "native", "opencv")
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True)
_SWITCH |= dict.fromkeys(("0", "false", "no", "off"), False)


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

    @property
    def names_a_fork(self) -> bool:
        """Whether the user chose what they deploy on, and not just where we build the original."""
        return bool(self.darknet or self.image) or self.engine == "opencv"


def settle(options: Mapping[str, Any]) -> Settings:
    """`options` has the fields of `Settings`, with None for those that were not given."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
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
    _refuse_inapplicable(settings, given)
    return settings


def _refuse_inapplicable(settings: Settings, given: Mapping[str, Any]) -> None:
    """Only what the call gave counts, since the environment serves many calls."""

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
    try:
        if isinstance(default, bool):
            return _SWITCH[text.lower()]
        return float(text) if isinstance(default, float) else text
    except (KeyError, ValueError):
        wanted = "1 or 0" if isinstance(default, bool) else "a number"
        raise BadInput(f"{variable}: expected {wanted}, found {text!r}.") from None
