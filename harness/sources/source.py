"""The `Source` class, which every way of reading PyTorch's side returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from harness.causes import Difference
from harness.checkpoint.load import NAME_KEYS, TIMM_RECORD, Checkpoint, name_list
from harness.checkpoint.unpickle import attributes
from harness.console import listed
from harness.errors import BadInput
from harness.facts import Basis, Claim, Fact
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import Params, flaw
from harness.tracing.recording.model import whole_modules

if TYPE_CHECKING:
    from torch import nn

    from harness.tracing.matching.bind import Binding


@dataclass
class Source:
    """PyTorch's side of a conversion: each layer's tensors, and the evidence about them."""

    net: Network  # the user's, unless a layer had to be added to it
    params: dict[int, Params]  # by layer
    checkpoint: Checkpoint | None = None
    binding: "Binding | None" = None  # the match of a module's graph to the cfg, if there is one
    drafted: bool = False  # we wrote the cfg, so a fix has to name options and not its lines
    movable: list[int] = field(default_factory=list)  # layers whose tensors rest on order alone
    differences: list[Difference] = field(default_factory=list)  # evidence against a fact
    questions: list[str] = field(default_factory=list)  # guesses that only the user can confirm
    letterboxed: str = ""  # the code base, if it is known to train on letterboxed images
    claims: dict[Fact, Claim] = field(default_factory=dict)
    # The layers whose class output was fixed at 1, each with its head's number of anchors.
    sure_classes: dict[int, int] = field(default_factory=dict)
    audit: str = "not-needed"  # or the `State` that the batch-norm audit ended in
    notes: list[str] = field(default_factory=list)

    def claim(self, fact: Fact, basis: Basis, detail: str) -> None:
        """Record what a fact rests on. Of several bases the strongest stays."""
        strongest_first = list(Basis)
        known = self.claims.get(fact)
        if not known or strongest_first.index(basis) < strongest_first.index(known.basis):
            self.claims[fact] = Claim(fact, basis, detail)

    @property
    def names(self) -> list[str]:
        """The class names that the checkpoint records, or else the module. It may be empty."""
        lists = [self.checkpoint.names] if self.checkpoint else []
        for module in self.whole_modules:
            lists += [name_list(getattr(module, key, None)) for key in NAME_KEYS]
        return next(filter(None, lists), []) or self._timm_names()

    def _timm_names(self) -> list[str]:
        """Return timm's labels, unless their count shows that the classifier is a new one."""
        states = [vars(module) for module in self.whole_modules]
        if self.checkpoint:
            states.append(attributes(self.checkpoint.modules.get("")))
        for state in states:
            names = name_list(attributes(state.get(TIMM_RECORD)).get("label_names"))
            if names and len(names) == self.net.classes:
                return names
        return []

    @property
    def whole_modules(self) -> list["nn.Module"]:
        """The user's module and those that it only wraps. It is empty without a module."""
        return whole_modules(self.binding.model.module) if self.binding else []

    @property
    def unfused_params(self) -> dict[int, Params]:
        """The layers' tensors, with those of the module's batch norms that the cfg lacks."""
        return self.params | (self.binding.unfused if self.binding else {})

    @property
    def has_own_boxes(self) -> bool:
        """Whether the user's module decodes boxes, which then show how it reads its heads."""
        return bool(self.binding and self.binding.decoder)

    def require_finite(self, layers: Iterable[Layer]) -> None:
        for layer in layers:
            if problem := flaw(self.params[layer.index]):
                where = self.checkpoint.path if self.checkpoint else "The model"
                raise BadInput(f"{where}, for {layer}: {problem}. Use an earlier checkpoint.")

    def require_agreement(self) -> None:
        """Refuse with the first difference, and the layers and fixes of all with its cause."""
        if not self.differences:
            return
        first = self.differences[0]
        alike = [found for found in self.differences if found.cause == first.cause]
        layers = dict.fromkeys(found.layer for found in alike)
        other_layers = [layer for layer in layers if layer not in (None, first.layer)]
        sentences = [first.message]
        if other_layers:
            sentences.append(f"It differs at layers {listed(other_layers)} too.")
        sentences += dict.fromkeys(found.fix for found in alike)
        raise BadInput(" ".join(sentences))
