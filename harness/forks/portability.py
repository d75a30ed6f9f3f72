"""Which forks run these very files, in the builds that people make by default."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from harness.causes import Cause, Difference
from harness.forks.builds import build_faults
from harness.forks.fork import Fork
from harness.forks.known import FORKS
from harness.forks.support import misreadings
from harness.forks.text import cfg_objections, names_objections
from harness.formats.network import Network
from harness.formats.weights import WeightsFile


@dataclass(frozen=True)
class Portability:
    """Which forks run a set of files, and what keeps the others from it."""

    obstacles: dict[Fork, list[Difference]]  # for every fork; empty if it runs the files
    warnings: dict[Fork, list[str]] = field(default_factory=dict)  # for one that does
    unfit_command_lines: tuple[Fork, ...] = ()  # forks whose commands cannot run the network

    @property
    def forks(self) -> list[Fork]:
        """The forks that run the files."""
        return [fork for fork, found in self.obstacles.items() if not found]

    @property
    def runs_on(self) -> list[str]:
        return [fork.name for fork in self.forks]

    @property
    def library_only(self) -> list[str]:
        """The names of the forks that run the files only if their library is called."""
        return [fork.name for fork in self.forks if fork in self.unfit_command_lines]

    @property
    def caveats(self) -> list[str]:
        return [warning for fork in self.forks for warning in self.warnings.get(fork, [])]

    @property
    def notes(self) -> list[str]:
        """Sentences that name the forks, and say why the others are left out."""
        forks = titles(self.runs_on, self.library_only)
        notes = [f"Runs on {forks}." if forks else "No known darknet runs all of these files."]
        for found in filter(None, self.obstacles.values()):
            notes.append(f"Not for every fork: {found[0]}")
        return [*notes, *self.caveats]


def titles(names: list[str], library_only: list[str]) -> str:
    """Return the named forks as a list in a sentence."""
    parts = []
    for name in names:
        title = FORKS[name].title
        parts.append(f"{title} (library only)" if name in library_only else title)
    return ", ".join(parts)


def portability(
    net: Network,
    names: tuple[str, bytes] | None = None,
    exponents: Mapping[int, float] | None = None,
    *,
    weights: WeightsFile | None = None,
    letterboxed: str = "",
    threshold: float | None = None,
) -> Portability:
    """Find out which forks run these files. Every command asks here, with all that it knows.

    `names` is a names file's path and bytes, and `exponents` is as for `build_faults`.
    `letterboxed` is the code base, if it is known to train on letterboxed images.
    """
    obstacles = {}
    warnings = {}
    for fork in FORKS.values():
        found = misreadings(net, fork) + cfg_objections(net, fork)
        if names:
            found += names_objections(*names, fork)
        if weights:
            found += _weights_objections(net, weights, fork)
        if letterboxed:
            found += _stretching(net, letterboxed, fork)
        obstacles[fork] = found + build_faults(net, fork, exponents or {})
        warnings[fork] = [*_command_line(net, fork), *_score_floors(net, fork, threshold)]
    unfit = tuple(fork for fork in FORKS.values() if fork.command_line(net))
    return Portability(obstacles, warnings, unfit)


def _weights_objections(net: Network, weights: WeightsFile, fork: Fork) -> Iterator[Difference]:
    if weights.header.has_huge_version and not fork.reads_huge_versions:
        message = f"{weights.path}: {fork.title} misreads version {weights.header.version}."
        yield Difference(Cause.HEADER, None, message, "Convert it to a .pth and back.")
    missing = [layer for layer in net.weighted if not weights.holds(layer)]
    if missing and not fork.reads_partial_weights:
        message = f"{weights.path}: {fork.title} stops at a partial file."
        fix = f"Write it with `adapt --target {fork.name}`."
        yield Difference(Cause.PARTIAL_FILE, missing[0].index, message, fix)


def _stretching(net: Network, letterboxed: str, fork: Fork) -> Iterator[Difference]:
    """Report a fork that would stretch images only because the cfg does not say otherwise."""
    if fork.always_letterboxes or fork.leaves_fit_to_caller or net.states_fit:
        return
    message = (
        f"{net.file}, line {net.section.line}: {letterboxed} trains on letterboxed images, and "
        f"{fork.title} stretches them."
    )
    fix = "Add letter_box=1 to [net]. To stretch all the same, add letter_box=0."
    yield Difference(Cause.FIT, None, message, fix)


def _command_line(net: Network, fork: Fork) -> Iterator[str]:
    if problem := fork.command_line(net):
        yield f"The command line of {fork.title} {problem}. Call its library instead."


def _score_floors(net: Network, fork: Fork, threshold: float | None) -> Iterator[str]:
    """Warn of each head whose `thresh` hides boxes in this fork.

    To darknet `thresh` is a training key, so YOLOv2's cfgs set it as high as 0.6.
    """
    for head in net.heads:
        floor = fork.score_floor(head)
        default_floor = fork.score_floors.get(head.kind, 0.0)
        if floor > min(default_floor, threshold or 1.0):
            yield (
                f"{head.place('thresh')}: {fork.title} reports no score below thresh={floor:g}. "
                "Set it lower to see weaker boxes there."
            )
