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
    """What one command writes: the weights, and the files that belong with them."""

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
        """Refuse to go on if writing would replace one of `inputs`, or someone's own file."""
        guard(self.outputs, inputs)

    def write(self, fill: Callable[[BinaryIO], object], size: int = 0) -> None:
        """Write all the files or none, so that a failure leaves every older file as it was.

        `fill` writes the weights, which take `size` bytes if that is known.
        """
        with ExitStack() as stack:
            for path, data in self._small_files():
                file = stack.enter_context(atomic(path))
                file.write(data)
                file.flush()  # so that a full disk shows before any file is replaced
            fill(stack.enter_context(atomic(self.weights, size)))
        if self.stale:
            self.stale.unlink(missing_ok=True)

    def _small_files(self) -> list[tuple[Path, bytes]]:
        """Return the path and contents of every file but the weights."""
        files = []
        if self.cfg:
            path, text = self.cfg
            files.append((path, cfg.encode(text)))
        if self.names:
            files.append(self.names)
        return files + [(output.path, data) for output, data in self.extras]


def deploy_cfg_path(weights: StrPath) -> Path:
    """Return where our own cfg goes, for weights that were converted under the user's cfg."""
    return Path(weights).with_name(Path(weights).name.removesuffix(".weights") + ".deploy.cfg")


def beside_users_cfg(weights: StrPath, users_cfg: StrPath, text: str | None) -> Bundle:
    """Return a bundle of the weights and, if `text` is given, a second cfg with that text."""
    path = deploy_cfg_path(weights)
    if text:
        return Bundle(Path(weights), (path, text))
    stale = _our_deploy_cfg(weights)
    if stale and stale.samefile(users_cfg):
        return Bundle(Path(weights))
    return Bundle(Path(weights), stale=stale)


def _our_deploy_cfg(weights: StrPath) -> Path | None:
    """Return the cfg that we wrote for older weights of this name, if nobody has edited it."""
    path = deploy_cfg_path(weights)
    return path if path.is_file() and signature.is_ours(cfg.read_text(path)) else None


def whole_model(weights: Path, text: str, names: Names | None, labels: list[str]) -> Bundle:
    """Return a bundle of cfg, weights and names under one stem.

    `names` says which file the labels came from. That file is left as it is if it already has the
    right path and labels.
    """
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
