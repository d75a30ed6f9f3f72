"""What a loaded module's first layers show of the input that it was trained on."""

from harness.formats.network import Network
from harness.formats.params import Params
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.input_range import examine_input_range


def input_evidence(net: Network, params: dict[int, Params], bgr: bool | None = None) -> Source:
    """Return a source with the differences and questions that speak against RGB in 0..1."""
    source = Source(net, params)
    request = SourceRequest(bgr=bgr)
    examine_input_range(source, request, Scaling.stated(request, net.shape[0]))
    return source
