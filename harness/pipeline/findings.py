"""What the stages have found so far, and the result that it amounts to."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from harness.causes import Difference
from harness.engines.job import Description
from harness.facts import Basis, Claim, Fact, assumed
from harness.files import StrPath, sha256
from harness.forks.deploying import renamed, second_cfg_note
from harness.forks.fork import Fork
from harness.forks.known import ORIGINAL
from harness.forks.portability import Portability, portability
from harness.formats import cfg
from harness.formats.editing import with_moved_places
from harness.formats.network import Network
from harness.pipeline.check_command import how_to_check
from harness.pipeline.deployment import NOT_KEPT, Deployment
from harness.pipeline.fit import fit_claim, fit_of
from harness.pipeline.reference import Reference
from harness.pipeline.request import THRESHOLD, Request
from harness.sources.basis import all_claims
from harness.sources.source import Source
from harness.verify import describe
from harness.verify.result import FAIL, PASS, UNVALIDATED, Obstacle, Result
from harness.verify.verdict import Judgement


@dataclass
class Findings:
    """One run's state. Each stage adds to it, and `result` reads it out."""

    request: Request
    reference: Reference
    deployment: Deployment
    engine: Description | None
    why_no_engine: str = ""
    judgement: Judgement | None = None
    portability: Portability | None = None  # None while the weights are not known to be right
    problem: Difference | None = None
    notes: list[str] = field(default_factory=list)
    confirmed: dict[Fact, str] = field(default_factory=dict)  # by --labels, and how
    files: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def deployed_fork(self) -> Fork:
        """The fork whose way of fitting images counts."""
        if self.request.target:
            return self.request.target
        if self.engine and self.request.engine and self.request.engine.names_a_fork:
            return self.engine.fork
        forks = self._able_forks
        if self.engine and self.engine.fork in forks:
            return self.engine.fork
        return forks[0] if forks else ORIGINAL

    @cached_property
    def _able_forks(self) -> list[Fork]:
        """The forks that take these files, whatever values the weights hold.

        It is first asked for once `deployment` is final.
        """
        return self.predict_portability().forks

    def predict_portability(
        self, net: Network | None = None, exponents: Mapping[int, float] | None = None
    ) -> Portability:
        """Predict what each fork makes of the deployed files, or of those with `net` as cfg."""
        return portability(
            net or renamed(self.deployment.net, self.deployment.cfg_path),
            self.deployment.names,
            exponents,
            weights=self.reference.users_weights,
            letterboxed="" if self.request.fit else self.reference.source.letterboxed,
            threshold=self.request.threshold,
        )

    @property
    def deployed_source(self) -> Source:
        """PyTorch's side, with the cfg that will be deployed."""
        return replace(self.reference.source, net=self.deployment.net)

    @property
    def fit(self) -> str:
        return self.request.fit or fit_of(self.deployed_source, self.deployed_fork)

    def result(self) -> Result:
        """Return the public record of all this."""
        source = self.reference.source
        claims = self._claims()
        result = Result(
            verdict=self._verdict(),
            reference=self._other_side(),
            tolerance=self.request.tolerance,
            threshold=self.request.threshold or THRESHOLD,
            audit=source.audit,
            assumed=assumed(claims),
            facts=claims,
            notes=self._notes(),
            layers=describe.layers(source, self.judgement, self.reference.users_weights),
            files=self._files(),
            versions=describe.versions(self.engine),
        )
        if self.engine:
            result.engine = self.engine.name
            result.fork = self.engine.fork.name
            result.cuda = self.engine.cuda
        if self.problem:
            result.cause = self.problem.cause
            result.first_bad_layer = self.problem.layer
            result.message = self.problem.message
            result.fix = self.problem.fix
        if self.judgement:
            result.images = self.judgement.images
            result.boxes_matched = sum(image.boxes_matched for image in result.images)
            result.evidence = self.judgement.evidence
            if self.problem is self.judgement.problem:
                result.smallest_tolerance = self.judgement.smallest_tolerance
        if self.portability:
            result.runs_on = self.portability.runs_on
            result.library_only = self.portability.library_only
            result.not_on = _first_obstacles(self.portability)
        return result

    def _verdict(self) -> str:
        if self.problem:
            return FAIL
        return PASS if self.judgement else UNVALIDATED

    def _other_side(self) -> str:
        return "model" if self.reference.source.binding else "cfg"

    def _fit_claim(self) -> Claim:
        forks = self.portability.forks if self.portability else []
        return fit_claim(self.deployed_source, self.deployed_fork, forks, self.request.fit)

    def _claims(self) -> list[Claim]:
        """Return every fact with its basis."""
        names = self.reference.names
        others = [self._fit_claim()]
        if names.labels or self.deployment.net.heads:
            others.append(names.claim)
        agreed = self.judgement is not None and not self.judgement.problem
        return list(map(self._with_labels, all_claims(self.reference.source, others, agreed)))

    def _with_labels(self, claim: Claim) -> Claim:
        if claim.fact not in self.confirmed:
            return claim
        return Claim(claim.fact, Basis.LABELS, f"{claim.detail}; {self.confirmed[claim.fact]}")

    def _notes(self) -> list[str]:
        """Return the notes. Advice on using the files is left out after a failure."""
        reference = self.reference
        deployment = self.deployment
        notes = reference.source.notes
        if draft := reference.first_draft:
            notes = with_moved_places(notes, draft, self.deployment.net)
        notes = notes + (self.judgement.notes if self.judgement else [])
        if self.problem:
            return notes
        if self.portability:
            notes += self.portability.caveats
        notes += self.notes
        if self.portability and deployment.usage:
            notes += deployment.usage.notes(self.portability.forks)
        onnx = self.request.onnx  # which needs no cfg beside it
        if not self.judgement:
            notes.append(
                f"UNVALIDATED: no engine ran this export. {self.why_no_engine} To validate it, run "
                f"{self._how_to_validate()}"
            )
        elif reference.users_net and deployment.net is not reference.users_net and not onnx:
            path = deployment.cfg_path if deployment.bundle else None
            notes.append(second_cfg_note(reference.users_net, reference.source.net, path))
        return notes

    def _how_to_validate(self) -> str:
        return how_to_check(self.request, self.deployment)

    def _files(self) -> dict[str, dict[str, str]]:
        """Return the files' paths and hashes. Converted weights have a path only if kept."""
        if self.request.weights or "weights" not in self.files:
            return self.files
        is_kept = self.request.output and not self.problem
        path = str(self.request.output) if is_kept else NOT_KEPT
        return self.files | {"weights": self.files["weights"] | {"path": path}}


def _first_obstacles(found: Portability) -> list[Obstacle]:
    obstacles = []
    for fork, differences in found.obstacles.items():
        if differences:
            first = differences[0]
            obstacles.append(
                Obstacle(fork.name, first.cause, first.layer, first.message, first.fix)
            )
    return obstacles


def hashed_files(findings: Findings, weights: StrPath | None) -> dict[str, dict[str, str]]:
    """Return the path and SHA-256 of each file that the verdict is about, by its role."""
    checkpoint = findings.reference.source.checkpoint
    deployment = findings.deployment
    on_disk = {"checkpoint": checkpoint.path if checkpoint else None, "weights": weights}
    in_memory = {
        "cfg": (deployment.cfg_path, cfg.encode(deployment.net.text)),
        "names": deployment.names,
    }
    files = {}
    for role, path in on_disk.items():
        if path:
            files[role] = {"path": str(path), "sha256": sha256(path)}
    for role, file in in_memory.items():
        if file:
            name, contents = file
            files[role] = {"path": name, "sha256": hashlib.sha256(contents).hexdigest()}
    return files
