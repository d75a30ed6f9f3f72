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
from harness.formats.data_file import DataFile, disagreement, plan_data_file
from harness.formats.kinds import DARKNETS
from harness.formats.network import Network

_PICTURES = (".jpg", ".jpeg", ".png")  # that every build decodes
_SAMPLE = "images/photos/chelsea.png"
_MOST_NAMES_COMPARED = 2000  # each is looked for in every other


@dataclass(frozen=True)
class Usage:
    """The files that darknet's commands are given for one network."""

    net: Network
    weights: Path
    data: DataFile
    image: Path | None  # to run on. None if the weights are only a start for training
    for_training: bool

    def notes(self, forks: Sequence[Fork]) -> list[str]:
        """Return sentences and commands for the `forks` that run the files, each as a note."""
        darknets = [
            fork for fork in forks if fork.name in DARKNETS and not fork.command_line(self.net)
        ]
        if not darknets:
            return ["No darknet's command line runs or trains this network, so none is given."]
        notes = []
        if not self.data.files:
            if problem := disagreement(self.data):
                return [
                    f"{self.data.path} is yours, and {problem}. To "
                    "get this model's .data file and commands, remove it or choose another output."
                ]
            notes.append(f"{self.data.path} is yours, so it is left as it was.")
        if self.image:
            notes += self._running(darknets, self.image)
        if self.for_training and has_loss(self.net):
            notes += self._training(darknets)
        return notes

    def _running(self, forks: list[Fork], image: Path) -> Iterator[str]:
        """Yield a sentence, and the command that runs the network on `image`."""
        picture = self._argument(image)
        sentence = f"This runs it in {_titles(forks)}."
        if self.net.heads:
            if any(fork.stops_without_glyphs for fork in forks):
                sentence += " The original needs its folder data/labels where it runs."
            yield sentence
            # The original opens a window unless it has -out, and the others unless -dont_show.
            yield self._command("test", picture, "-out", "predictions", "-dont_show")
        else:
            yield sentence
            yield self._command("predict", picture)

    def _training(self, forks: list[Fork]) -> Iterator[str]:
        """Yield what to know before training, and then the command that trains the network."""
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
        """Return a shell line for `darknet ...

        action`, after the command `first` if there is one.
        """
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
    """Add the .data file to the bundle, if darknet has commands for such a network.

    The commands run it on the first of `images` that every build decodes, or on a sample. Weights
    that are not `is_complete` are only a start for training, and get no command that runs them.
    """
    is_classifier = gives_vector(net) and (gives_probabilities(net) or has_loss(net))
    if not net.heads and not is_classifier:
        return bundle, None
    data = plan_data_file(bundle.weights, net, labels, names_file)
    pictures = (path for path in images if path.suffix.lower() in _PICTURES)
    image = next(pictures, shipped(_SAMPLE)) if is_complete else None
    usage = Usage(net, bundle.weights, data, image, for_training)
    return replace(bundle, extras=data.files), usage


def as_argument(path: StrPath) -> str:
    """Return the path in a form that no program takes for an option."""
    text = os.fspath(path)
    return os.path.join(os.curdir, text) if text.startswith("-") else text


def _titles(forks: Sequence[Fork]) -> str:
    return " or ".join(fork.title for fork in forks)


def _nested_names(labels: list[str]) -> Iterator[str]:
    """Warn of the first name that is part of another.

    data.c:fill_truth gives an image every class whose name is anywhere in its path.
    """
    names = labels[:_MOST_NAMES_COMPARED]
    for number, name in enumerate(names):
        others = names[:number] + names[number + 1 :]
        containing = (other for other in others if name in other)
        if first := next(containing, None):
            yield f"Rename {name!r} before training: darknet would find it in {first!r} too."
            return
