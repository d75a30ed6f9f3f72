"""The first stage: PyTorch's side, and the names of its classes."""

from dataclasses import dataclass

from harness.causes import Cause
from harness.errors import BadInput, inapplicable
from harness.formats.names import Names, find_names
from harness.formats.network import Network
from harness.formats.weights import WeightsFile
from harness.formats.weights_match import weights_mismatch
from harness.pipeline.classifier import end_classifier
from harness.pipeline.request import Request
from harness.pipeline.training import prepare_for_training
from harness.sources.class_repair import unrepaired_classes
from harness.sources.drafted import Draft, draft_source
from harness.sources.read import read_source
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.sources.untrained import refuse_untrained, untrained_reason
from harness.sources.weights import from_weights
from harness.verify.diagnose import file_fault


@dataclass
class Reference:
    """What darknet is compared with, and the user's files that it was read from."""

    source: Source
    names: Names
    users_net: Network | None  # the cfg as the user gave it; None for an export
    users_weights: WeightsFile | None
    first_draft: Network | None = None  # of an export. The source's notes name its lines

    @property
    def is_lone_weights_file(self) -> bool:
        """Whether there is only a .weights file, from which both sides then read."""
        return not self.source.checkpoint and not self.source.binding


def open_reference(request: Request, wanted: SourceRequest) -> Reference:
    """Read PyTorch's side from whatever the user gave, with all the evidence that it holds."""
    net = None
    file = None
    if isinstance(request.cfg, Draft):
        source = draft_source(wanted, request.cfg)
    else:
        net = request.network()
        file = WeightsFile(request.weights) if request.weights else None
        source = _against_weights(wanted, net, file) if file else read_source(wanted, net)
    first_draft = source.net if source.drafted else None
    is_written = request.output or (request.is_export and not request.weights)
    if is_written and not request.untrained:
        refuse_untrained(source, wanted)
    elif not request.untrained and (reason := untrained_reason(source)):
        source.notes.append(f"These weights are untrained: {reason}. Is the checkpoint missing?")
    if not source.net.heads:
        inapplicable("this network gives no boxes", threshold=request.threshold)
    names = find_names(source.net, request.names, source.names, look_beside=net is not None)
    if names.conflict and not wanted.trust_cfg:
        source.differences.append(names.conflict)
    if isinstance(request.cfg, Draft):
        end_classifier(source, request.cfg.heads.softmax, names.labels, request.for_training)
    if request.for_training and not source.differences:
        prepare_for_training(source, request)
    return Reference(source, names, net, file, first_draft)


def _against_weights(wanted: SourceRequest, net: Network, file: WeightsFile) -> Source:
    """Read PyTorch's side for a check of the user's file, and compare that file's bytes."""
    problem = weights_mismatch(file, net)
    if problem and problem.cause == Cause.NOT_WEIGHTS:
        raise BadInput(str(problem))
    if not wanted.checkpoint and wanted.model is None:
        wanted.refuse_options("a .weights file is checked alone here, with no checkpoint or model")
        return from_weights(file, net, wanted.images, wanted.trust_cfg)
    source = read_source(wanted, net)
    if fault := file_fault(file, net, source.params):
        source.differences.insert(0, fault)
    source.differences[:0] = unrepaired_classes(source, file)
    return source
