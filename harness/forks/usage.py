"""The `darknet` commands that run and train what we write. Each works in a shell as it is."""

import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.files import StrPath, shipped
from harness.forks.fork import Fork
from harness.forks.training import can_train, training_caveats
from harness.formats.bundle import Bundle
from harness.formats.classifier import gives_probabilities, gives_vector, has_loss
from harness.formats.data_file import DataFile, plan_data_file, stated_classes
from harness.formats.kinds import DARKNETS
from harness.formats.network import Network

_PICTURES = (".jpg", ".jpeg", ".png")  # that every build decodes
_SAMPLE = "images/photos/chelsea.png"
_MOST_NAMES_COMPARED = 2000  # each is looked for in every other


@dataclass(frozen=True)
class Usage:
    net: Network
    weights: Path
    data: DataFile
    image: Path | None  # to run on. None if the weights are only a start for training
    for_training: bool

    def notes(self, forks: Sequence[Fork]) -> list[str]:
        """For the `forks` that run the files. A command is a note of its own."""
        darknets = [x for x in forks if x.name in DARKNETS and not x.command_line(self.net)]
        if not darknets:
            return ["No darknet's command line runs or trains this network, so none is given."]
        notes = []
        if not self.data.files:
            if stated_classes(self.data.path) != str(self.net.classes):
                return [
                    f"{self.data.path} is yours, and does not have classes={self.net.classes}. To "
                    "get this model's .data file and commands, remove it or choose another output."
                ]
            notes.append(f"{self.data.path} is yours, so it is left as it was.")
        if self.image:
            notes += self._running(darknets, self.image)
        if self.for_training and has_loss(self.net):
            notes += self._training(darknets)
        return notes

    def _running(self, forks: list[Fork], image: Path) -> Iterator[str]:
        picture = self._argument(image)
        if self.net.heads:
            glyphs = " The original needs its folder data/labels where it runs."
            needs_glyphs = any(fork.stops_without_glyphs for fork in forks)
            yield f"This runs it in {_titles(forks)}.{glyphs if needs_glyphs else ''}"
            # The original opens a window unless it has -out, and the others unless -dont_show.
            yield self._command("test", picture, "-out", "predictions", "-dont_show")
        else:
            yield f"This runs it in {_titles(forks)}."
            yield self._command("predict", picture)

    def _training(self, forks: list[Fork]) -> Iterator[str]:
        able = [fork for fork in forks if can_train(self.net, fork)]
        if len(able) < len(forks):
            unable = _titles([fork for fork in forks if fork not in able])
            yield f"A classifier needs a square input to be trained in {unable}."
        if not able:
            return
        yield from training_caveats(self.net, able)
        if self.net.heads:
            labelled = "each with its boxes in a .txt file"
        else:
            labelled = f"each with one class's name in its path, such as {self.data.labels[0]}"
            yield from _nested_names(self.data.labels)
        listing = (
            self.data.train_list if self.data.files else f"the list that {self.data.path} names"
        )
        yield f"This trains it in {_titles(able)}. First put your images in {listing}, {labelled}."
        # Darknet makes no folder, and would find that out when it saves.
        backup = ["mkdir", "-p", self._argument(self.data.backup)]
        yield self._command("train", "-dont_show", first=backup)

    def _command(self, action: str, *more: str, first: Sequence[str] = ()) -> str:
        files = map(self._argument, (self.data.path, Path(self.net.file), self.weights))
        kind = "detector" if self.net.heads else "classifier"
        steps = [first, ["darknet", kind, action, *files, *more]]
        command = " && ".join(shlex.join(step) for step in steps if step)
        if self.data.folder == Path():
            return f"  {command}"
        return f"  (cd {shlex.quote(as_argument(self.data.folder))} && {command})"

    def _argument(self, path: StrPath) -> str:
        return as_argument(self.data.from_folder(path))


def with_usage(
    bundle: Bundle,
    net: Network,
    labels: Sequence[str],
    names_file: StrPath | None,
    *,
    for_training: bool,
    images: Sequence[Path] = (),
    is_complete: bool = True,
) -> tuple[Bundle, Usage | None]:
    """Add the .data file, if darknet has commands for such a network."""
    is_classifier = gives_vector(net) and (gives_probabilities(net) or has_loss(net))
    if not net.heads and not is_classifier:
        return bundle, None
    data = plan_data_file(bundle.weights, net, labels, names_file)
    pictures = (path for path in images if path.suffix.lower() in _PICTURES)
    image = next(pictures, shipped(_SAMPLE)) if is_complete else None
    usage = Usage(net, bundle.weights, data, image, for_training)
    return replace(bundle, extras=data.files), usage


def as_argument(path: StrPath) -> str:
    """A path that no program takes for an option."""
    text = os.fspath(path)
    return os.path.join(os.curdir, text) if text.startswith("-") else text


def _titles(forks: Sequence[Fork]) -> str:
    return " or ".join(fork.title for fork in forks)


def _nested_names(labels: list[str]) -> Iterator[str]:
    """data.c:fill_truth gives an image every class whose name is anywhere in its path."""
    names = labels[:_MOST_NAMES_COMPARED]
    for number, name in enumerate(names):
        others = (x for position, x in enumerate(names) if position != number and name in x)
        if other := next(others, None):
            yield f"Rename {name!r} before training: darknet would find it in {other!r} too."
            return
