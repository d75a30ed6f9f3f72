"""Which forks run these very files, in the builds that people make by default."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from harness.causes import Difference
from harness.forks.builds import build_faults
from harness.forks.fork import Fork
from harness.forks.known import FORKS
from harness.forks.support import misreadings
from harness.forks.text import cfg_objections, names_objections
from harness.formats.network import Network


@dataclass(frozen=True)
class Portability:
    obstacles: dict[Fork, list[Difference]]  # for every fork; empty if it runs the files
    caveats: tuple[str, ...] = ()  # about forks that do run them

    @property
    def forks(self) -> list[Fork]:
        return [fork for fork, found in self.obstacles.items() if not found]

    @property
    def runs_on(self) -> list[str]:
        return [fork.name for fork in self.forks]

    @property
    def notes(self) -> list[str]:
        """Sentences that name the forks, and say why the others are left out."""
        titles = ", ".join(fork.title for fork in self.forks)
        notes = [f"Runs on {titles}." if titles else "No known darknet runs all of this cfg."]
        for found in filter(None, self.obstacles.values()):
            notes.append(f"Not for every fork: {found[0]}")
        return [*notes, *self.caveats]


def portability(
    net: Network,
    names: tuple[str, bytes] | None = None,
    lowest: Mapping[int, float] | None = None,
) -> Portability:
    """`names` is a names file's path and bytes. `lowest` is as for `build_faults`."""
    obstacles = {}
    for fork in FORKS.values():
        found = misreadings(net, fork) + cfg_objections(net, fork)
        if names:
            found += names_objections(*names, fork)
        obstacles[fork] = found + build_faults(net, fork, lowest or {})
    running = [fork for fork, found in obstacles.items() if not found]
    caveats = [caveat for fork in running for caveat in _raised_floors(net, fork)]
    return Portability(obstacles, tuple(caveats))


def _raised_floors(net: Network, fork: Fork) -> Iterator[str]:
    """To darknet `thresh` is a training key, so YOLOv2's cfgs set it as high as 0.6."""
    for head in net.heads:
        floor = fork.score_floor(head)
        if floor > fork.score_floors.get(head.kind, 0.0):
            yield (
                f"{head.place('thresh')}: {fork.title} reports no score below thresh={floor:g}. "
                "Lower it to see weaker boxes there."
            )
