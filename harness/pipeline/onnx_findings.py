"""The result for an ONNX file. No fork deploys it, so none of their habits or limits applies."""

from dataclasses import dataclass

from harness.engines.onnx_runtime import OnnxModel
from harness.facts import Basis, Claim, Fact
from harness.forks.fork import Fork
from harness.forks.known import ALEXEYAB
from harness.images import LETTERBOX
from harness.pipeline.findings import Findings
from harness.pipeline.fit import fit_of
from harness.verify.result import ONNX


@dataclass
class OnnxFindings(Findings):
    """`Findings` whose fit and other side are those of an ONNX file."""

    theirs: OnnxModel | None = None  # another converter's file
    reached_the_file: bool = False  # or else an engine disagreed with the model first

    @property
    def deployed_fork(self) -> Fork:
        """Images are fitted as by the fork that trains most models."""
        return ALEXEYAB

    @property
    def fit(self) -> str:
        return self._fit_and_basis()[0]

    def _fit_and_basis(self) -> tuple[str, Basis, str]:
        """Return the fit, what it rests on, and where it came from in words."""
        source = self.reference.source
        if self.request.fit:
            return self.request.fit, Basis.GIVEN, "from --fit"
        if self.theirs and self.theirs.fit:
            return self.theirs.fit, Basis.READ, "as the ONNX file says"
        if source.letterboxed and not source.net.states_fit:
            return LETTERBOX, Basis.READ, f"as in {source.letterboxed}"
        fit = fit_of(source, self.deployed_fork)
        if source.net.states_fit and source.net.heads:
            return fit, Basis.GIVEN, "as the cfg says"
        return fit, Basis.GUESSED, f"as {self.deployed_fork.title} does"

    def _fit_claim(self) -> Claim:
        fit, basis, origin = self._fit_and_basis()
        return Claim(Fact.FIT, basis, f"{fit}, {origin}; your own code has to do that")

    def _other_side(self) -> str:
        return ONNX if self.reached_the_file else super()._other_side()

    def _how_to_validate(self) -> str:
        assert self.request.onnx
        return (
            "the same command with an engine, or `darknet-harness check` with the same model and "
            f"cfg, and --weights {self.request.onnx.path}"
        )
