"""PyTorch's side of a conversion: each layer's tensors, and how sure we are of them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from harness.checkpoint import conventions, epsilon
from harness.checkpoint.load import Checkpoint, load_checkpoint, name_list
from harness.checkpoint.mapping import map_checkpoint
from harness.console import listed
from harness.errors import BadInput
from harness.files import StrPath
from harness.formats.layer import Difference, Layer
from harness.formats.network import Network
from harness.formats.params import Params, flaw
from harness.tracing.model import Model, ModelSource, open_module

if TYPE_CHECKING:
    from harness.tracing.bind import Binding
    from harness.tracing.record import Trace


class SourceOptions(TypedDict, total=False):
    model: ModelSource | None  # MODULE:FACTORY, a factory, or a module
    entry: str | None  # which model of a checkpoint that holds several
    mapping: StrPath | None
    bn_eps: float | None
    trust_cfg: bool  # over what the checkpoint suggests about activations and box decoding
    mean: Sequence[float]  # what the model's training code did to an RGB image in 0..1
    std: Sequence[float]
    bgr: bool


@dataclass
class Source:
    params: dict[int, Params]
    checkpoint: Checkpoint | None = None
    binding: "Binding | None" = None
    differences: list[Difference] = field(default_factory=list)
    audit: str = "not-needed"
    notes: list[str] = field(default_factory=list)
    finite: set[int] = field(default_factory=set)  # the layers that are known to be

    @property
    def names(self) -> list[str]:
        own = getattr(self.binding.model.module, "names", None) if self.binding else None
        return (self.checkpoint.names if self.checkpoint else []) or name_list(own)

    def require_finite(self, layers: Iterable[Layer]) -> None:
        for layer in layers:
            if layer.index not in self.finite and (problem := flaw(self.params[layer.index])):
                where = self.checkpoint.path if self.checkpoint else "The model"
                raise BadInput(f"{where}, for {layer}: {problem}. Use an earlier checkpoint.")
            self.finite.add(layer.index)

    @contextmanager
    def streamed(self, layer: Layer) -> Iterator[None]:
        """Check a layer before its one use, and give back its memory after."""
        self.require_finite([layer])
        yield
        if self.checkpoint and not self.binding:
            self.checkpoint.release(self.params[layer.index].keys.values())

    def require_agreement(self) -> None:
        if self.differences:
            first, *rest = self.differences
            fixes = dict.fromkeys(d.fix for d in self.differences if d.cause == first.cause)
            more = f" It differs at layers {listed([d.layer for d in rest])} too." * bool(rest)
            trust = " If the cfg is right, pass --trust-cfg." * (
                self.binding is None and self.audit != "wrong"
            )
            raise BadInput(f"{first.message}{more} {' '.join(fixes)}{trust}")


def given_eps(options: SourceOptions) -> float | None:
    if (eps := options.get("bn_eps")) is not None and not 0 < eps < 1:
        raise BadInput(f"Expected --bn-eps above 0 and below 1, such as 1e-5, found {eps}.")
    return eps


def open_model(path: StrPath | None, options: SourceOptions) -> tuple[Model, Checkpoint | None]:
    if (source := options.get("model")) is None:
        raise BadInput("Expected --model MODULE:FACTORY, found none.")
    checkpoint = load_checkpoint(path, options.get("entry")) if path else None
    mean, std = tuple(options.get("mean") or ()), tuple(options.get("std") or ())
    return Model(open_module(source, checkpoint), mean, std, bool(options.get("bgr"))), checkpoint


def read_source(
    path: StrPath | None,
    net: Network,
    options: SourceOptions,
    images: Sequence[Path] = (),
    streaming: bool = False,
) -> Source:
    """With `streaming` the caller must use each layer inside `Source.streamed`."""
    if options.get("model") is not None:
        if options.get("mapping"):
            raise BadInput("With --model the graph decides the mapping. Leave out --mapping.")
        return from_model(*open_model(path, options), net, given_eps(options))
    if options.get("mean") or options.get("std") or options.get("bgr"):
        raise BadInput("--mean, --std and --bgr describe a model's input. Pass --model too.")
    if not path:
        raise BadInput("Expected a checkpoint or --model, found neither.")
    return _from_checkpoint(
        load_checkpoint(path, options.get("entry")), net, options, images, streaming
    )


def from_model(
    model: Model,
    checkpoint: Checkpoint | None,
    net: Network,
    eps: float | None = None,
    traced: "Trace | None" = None,
) -> Source:
    from harness.tracing.bind import bind

    binding = bind(model, net, traced)
    params = {layer.index: binding.params[layer.index] for layer in net.weighted}
    params = {i: replace(p, eps=eps or p.eps) for i, p in params.items()}
    source = Source(params, checkpoint, binding, binding.differences)
    source.notes += checkpoint.notes if checkpoint else []
    source.require_finite(net.weighted)
    _note_eps(source, "from --bn-eps" if eps else "from the model")
    pickled = {
        conventions.pickled_eps(checkpoint, p.keys) or p.eps for p in params.values() if checkpoint
    }
    if not eps and (others := pickled - {p.eps for p in params.values()}):
        raise BadInput(
            f"The model's batch norms lack the epsilon {min(others):g} that the checkpoint was "
            "trained with. Set it in the model, or choose one with --bn-eps."
        )
    if net.heads:
        how = "its own" if binding.decoder else "decoded from its raw heads as the cfg says"
        source.notes.append(f"The model's boxes are {how}.")
    if binding.reversed:
        source.notes.append(
            f"The model concatenates in another order than layers {listed(binding.reversed, 20)}. "
            "The kernels that read them are permuted to match."
        )
    return source


def _from_checkpoint(
    checkpoint: Checkpoint,
    net: Network,
    options: SourceOptions,
    images: Sequence[Path],
    streaming: bool,
) -> Source:
    mapping = map_checkpoint(checkpoint, net, options.get("mapping"))
    params = {}
    for index, unit in mapping.units.items():
        shapes = net.layers[index].arrays
        arrays = {name: checkpoint.array(key) for name, key in unit.keys.items()}
        arrays = {name: a.reshape(shapes.get(name, a.shape)) for name, a in arrays.items()}
        conventions.fold_implicit(checkpoint, unit, arrays)
        params[index] = Params(arrays, keys=unit.keys)
    base = conventions.recognise(checkpoint)
    reason, other = epsilon.settle_eps(checkpoint, base, params, given_eps(options))
    basis = {"index": "the layer indices in its keys", "file": "the mapping file"}
    how = f"Mapped {len(params)} layers by {basis.get(mapping.basis, 'order and shape')}."
    source = Source(params, checkpoint, notes=[*checkpoint.notes, how])
    if other or not streaming:
        source.require_finite(net.weighted)
    is_v7 = any(key.endswith(".implicit") for key in checkpoint.tensors)
    if mapping.movable or is_v7:  # a mapping places the layers, but does not say how they join
        doubt = "YOLOv7 concatenates in another order" if is_v7 and mapping.movable else ""
        _audit(source, net, mapping.movable, mapping.doubt or doubt, images)
    _note_eps(source, f"{reason}. {epsilon.effect(net, params, other)}" if other else reason)
    if not options.get("trust_cfg"):
        source.differences += conventions.differences(checkpoint, base, net, params)
    for layer in net.layers if base and base.pads_pool_with_zeros else ():
        if base and layer.kind == "maxpool" and (layer["size"], layer["stride"]) == (2, 1):
            source.notes.append(
                f"{base.name} pads {layer} with zeros and darknet does not, so boxes at the right "
                "and bottom edges can differ a little."
            )
    return source


def _audit(
    source: Source, net: Network, movable: list[int], doubt: str, images: Sequence[Path]
) -> None:
    from harness.checkpoint.audit import audit

    source.require_finite(net.weighted)
    result = audit(net, source.params, movable, images)
    source.params.update(result.params)
    source.audit = result.state
    if result.problem:
        source.differences.append(result.problem)
    elif result.state != "cannot-tell":
        source.notes.append(f"Audit: {result.state}; {result.message}.")
    elif doubt and source.checkpoint:
        raise BadInput(
            f"{source.checkpoint.path}: cannot tell which tensors belong to which layer: {doubt}, "
            f"and {result.message}. Pass --model, or place the layers with --mapping."
        )
    else:
        source.notes.append(
            f"Audit: cannot tell whether the order is right, because {result.message}. "
            "--model proves it."
        )


def _note_eps(source: Source, reason: str) -> None:
    if values := sorted({p.eps for p in source.params.values() if p.normalised}):
        source.notes.append(f"Batch-norm epsilon {listed([f'{v:g}' for v in values])}: {reason}.")
