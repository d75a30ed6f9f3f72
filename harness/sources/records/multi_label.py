"""Whether a classifier was trained to give each class a sigmoid of its own."""

import re
from collections.abc import Iterator

from harness.checkpoint.settings import Settings, settings_in, training_settings
from harness.sources.records.pickled import class_name, own_modules, settings
from harness.sources.source import Source

# As torch.nn names them.
_LOSS = re.compile(r"(torch\.)?(nn\.)?(BCELoss|BCEWithLogitsLoss|MultiLabel\w*Loss)(\(\))?")
# As torchmetrics' `task` and Hugging Face's `problem_type` have it, or as the name of a flag.
_MULTI_LABEL = re.compile(r"(is_)?multi[-_ ]?label([-_ ]classification)?", re.IGNORECASE)
_SETTINGS_OF_A_MODULE = ("config", "cfg", "args", "hparams")


def multi_label_sign(source: Source) -> str:
    """Return what in the model or the checkpoint shows multi-label training, or ""."""
    return next(_signs(source), "")


def _signs(source: Source) -> Iterator[str]:
    modules: list[object] = list(own_modules(source).values())
    holders = []
    if source.checkpoint:
        modules += source.checkpoint.modules.values()
        holders += training_settings(source.checkpoint.settings)
    for module in modules:
        if _LOSS.fullmatch(class_name(module)):
            yield f"its {class_name(module)}"
        holders += _settings_of(module)
    for holder in holders:
        for key, value in holder.items():
            if value is True and _MULTI_LABEL.fullmatch(str(key)):
                yield f"{key}=True"
            text = value if isinstance(value, str) else class_name(value)
            if _MULTI_LABEL.fullmatch(text) or _LOSS.fullmatch(text):
                yield f"{key}={text}"


def _settings_of(module: object) -> list[Settings]:
    """Return a module's attributes, and the settings that it keeps in them."""
    own = settings(module)
    configs = [getattr(own.get(name), "__dict__", {}) for name in _SETTINGS_OF_A_MODULE]
    kept = {key: value for key, value in own.items() if "hparams" in str(key)}
    kept |= {name: own.get(name) for name in _SETTINGS_OF_A_MODULE}
    return [own, *configs, *settings_in(kept).values()]
