"""The files that are deployed together. They are written together, and none is left stale."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from harness.errors import BadInput
from harness.files import StrPath, atomic
from harness.formats import cfg, signature
from harness.formats.names import Names, dump_names
from harness.formats.outputs import Output, cfg_output, guard, names_output, weights_output


@dataclass(frozen=True)
class Bundle:
    weights: Path
    cfg: tuple[Path, str] | None = None  # where to write, and what
    names: tuple[Path, bytes] | None = None
    stale: Path | None = None  # a cfg that we wrote for the weights that are being replaced
    extras: tuple[tuple[Output, bytes], ...] = ()  # what darknet's commands need besides

    @property
    def outputs(self) -> list[Output]:
        outputs = [weights_output(self.weights)]
        if self.cfg:
            outputs.append(cfg_output(*self.cfg))
        if self.stale:  # so that it is never one of the run's inputs
            outputs.append(cfg_output(self.stale, ""))
        if self.names:
            outputs.append(names_output(*self.names))
        return outputs + [output for output, _ in self.extras]

    def guard(self, inputs: Iterable[StrPath | None]) -> None:
        guard(self.outputs, inputs)

    def write(self, fill: Callable[[BinaryIO], object], size: int = 0) -> None:
        """`fill` writes the weights. If anything fails, every older file stays as it was."""
        with ExitStack() as stack:
            files = []
            if self.cfg:
                files.append((self.cfg[0], cfg.encode(self.cfg[1])))
            if self.names:
                files.append(self.names)
            files += [(output.path, data) for output, data in self.extras]
            for path, data in files:
                file = stack.enter_context(atomic(path))
                file.write(data)
                file.flush()  # so that a full disk shows before any file is replaced
            fill(stack.enter_context(atomic(self.weights, size)))
        if self.stale:
            self.stale.unlink(missing_ok=True)


def deploy_cfg_path(weights: StrPath) -> Path:
    """Where a cfg goes that we write for weights that were converted under the user's cfg."""
    return Path(weights).with_name(Path(weights).name.removesuffix(".weights") + ".deploy.cfg")


def beside_users_cfg(weights: StrPath, users_cfg: StrPath, text: str | None) -> Bundle:
    """Weights, and a second cfg if `text` is one."""
    path = deploy_cfg_path(weights)
    if text:
        return Bundle(Path(weights), (path, text))
    stale = _our_deploy_cfg(weights)
    return Bundle(Path(weights), stale=None if stale and stale.samefile(users_cfg) else stale)


def _our_deploy_cfg(weights: StrPath) -> Path | None:
    """One that we wrote for older weights of this name, and that nobody has edited."""
    path = deploy_cfg_path(weights)
    return path if path.is_file() and signature.is_ours(cfg.read_text(path)) else None


def whole_model(weights: Path, text: str, names: Names | None, labels: list[str]) -> Bundle:
    """A cfg, weights and names under one stem. `names` says which file the labels came from."""
    unnamed = Bundle(weights, (weights.with_suffix(".cfg"), text), stale=_our_deploy_cfg(weights))
    path = weights.with_suffix(".names")
    if not labels:
        if path.exists():
            raise BadInput(
                f"{path}: it would pass for this model's class names, which are not known. If it "
                f"is right, pass --names {path}. Otherwise remove it, or choose another output."
            )
        return unnamed
    is_in_place = names and names.file and path.exists() and path.samefile(names.file)
    if names and is_in_place and labels == names.labels:
        return unnamed
    return replace(unnamed, names=(path, dump_names(labels)))
