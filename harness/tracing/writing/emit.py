"""Write a traced model as a cfg, for the fork that is asked for or else for as many as possible."""

from dataclasses import dataclass, replace

from harness.causes import Difference
from harness.errors import BadInput
from harness.forks.known import ALEXEYAB, FORKS, OPENCV, ORIGINAL
from harness.forks.support import able_forks, misreadings
from harness.formats import cfg
from harness.formats.network import Network, parse_network
from harness.tracing.ending.endings import Ending
from harness.tracing.recording.record import Op, Trace
from harness.tracing.writing.section_writer import write_sections
from harness.tracing.writing.styles import Style, needs_workarounds
from harness.tracing.writing.workarounds import Workarounds


@dataclass
class Written:
    """A cfg that was written in one style, and parsed again."""

    net: Network
    style: Style
    origins: list[Op]  # of each layer

    @property
    def problems(self) -> list[Difference]:
        """What the fork that it was written for would still misread."""
        assert self.style.fork
        return misreadings(self.net, FORKS[self.style.fork])


def write_cfg(trace: Trace, ending: Ending, style: Style, file: str) -> Written:
    """Return the cfg in this style. `file` only names it in messages."""
    ends = style.nodes(trace, ending.ends, ending.decodings)
    sections, origins = write_sections(ends, ending, style.keeps_gradients)
    return Written(parse_network(cfg.dump(sections), file), style, origins)


def write_for(
    target: str | None, trace: Trace, ending: Ending, file: str, for_training: bool = False
) -> Written:
    """Return the best cfg for the target, or refuse if the target cannot run the model."""
    written = _best_draft(target, trace, ending, file)
    forks = [FORKS[target]] if target else able_forks(written.net)
    if for_training and any(fork.pointwise_overwrites_gradient for fork in forks):
        return write_cfg(trace, ending, replace(written.style, keeps_gradients=True), file)
    return written


def _best_draft(target: str | None, trace: Trace, ending: Ending, file: str) -> Written:
    """Return the target's draft. Without a target, write one for each fork and take the best."""
    workarounds = Workarounds(pads_pools=needs_workarounds(target))

    def draft(fork: str) -> Written:
        style = Style.for_fork(fork, workarounds).able_to_write(trace)
        return write_cfg(trace, ending, style, file)

    drafts = {}
    if target:
        drafts[target] = draft(target)
        if not drafts[target].problems:
            return drafts[target]
    drafts |= {fork: draft(fork) for fork in FORKS if fork != target}
    able = [fork for fork in FORKS if not drafts[fork].problems]
    if target or not able:
        raise _refusal(drafts[target or ALEXEYAB.name], able)
    # What OpenCV lacks costs layers, which are worth it only to have an engine that validates.
    if ORIGINAL.name in able and OPENCV.name in able:
        able.remove(OPENCV.name)
    return max((drafts[fork] for fork in able), key=_merit)


def _merit(written: Written) -> tuple[int, ...]:
    """Rank a draft: that the original runs it, then more forks, fewer layers and fewer weights."""
    net = written.net
    forks = able_forks(net)
    return ORIGINAL in forks, len(forks), -len(net.layers), -net.floats


def _refusal(failed: Written, able_targets: list[str]) -> BadInput:
    problem = failed.problems[0]
    place = failed.origins[problem.layer or 0].place()
    if able_targets:
        advice = f"Use --target {' or '.join(able_targets)}."
    else:
        advice = (
            "No target can take this model. End the model before this operation, and do the rest "
            "in your own code."
        )
    return BadInput(f"{place}: this cannot be written. In a draft of {problem.message} {advice}")
