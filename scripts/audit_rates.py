"""Measure how often the audit refuses correct models, and how often it finds planted faults.

    python -m scripts.audit_rates [--trials N] [--seed N] [--only TEXT] (FILE CFG | FOLDER)...

FILE is a checkpoint or a .weights file. A folder stands for every cfg in it, at any depth, that has
a .weights, .pth or .pt file of the same name beside it. The models have to be correct and trained,
and take input in 0..1. `export` writes such a pair for a model with another scaling.

Each trial ends in one of these ways. docs/audit-rates.md has the results.

    accepted    The conversion goes on, with the tensors where they were.
    repaired    It goes on, with the tensors moved to their right layers.
    misordered  It goes on, with the tensors moved into another wrong order.
    asked       It stops, for the user to state a fact such as the mapping.
    refused     It stops, because the statistics contradict the cfg.
"""

import argparse
import copy
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from harness.checkpoint.load import Checkpoint, load_checkpoint
from harness.checkpoint.statistics import has_statistics
from harness.errors import BadInput
from harness.files import shipped
from harness.formats import cfg
from harness.formats.editing import is_helper, title
from harness.formats.layer import Layer
from harness.formats.network import Network, at_small_size, parse_network, read_network
from harness.formats.params import Params, scaled_back
from harness.formats.weights import WeightsFile
from harness.formats.weights_match import read_params
from harness.images import find_images, fit, to_input
from harness.reference.module import Darknet
from harness.sources.checkpoint import from_checkpoint
from harness.sources.request import SourceRequest
from harness.sources.scaling import Scaling
from harness.sources.source import Source
from harness.sources.statistics.examine import examine_statistics
from tests.support.retrained import noise, recalibrated
from tests.support.seeded import photos

SUFFIXES = (".weights", ".pth", ".pt")
ACTIVATIONS = ("relu", "leaky", "swish", "mish")
SHORT_TRAINING = 10  # steps
OUTCOMES = ("accepted", "repaired", "misordered", "asked", "refused")


@dataclass(frozen=True)
class Model:
    net: Network
    params: dict[int, Params]

    @property
    def own_layers(self) -> list[Layer]:
        """The layers with weights, without the helper layers that `export` added."""
        return [layer for layer in self.net.weighted if self.params[layer.index].keys]

    def edited(self, layers: list[Layer], key: str, value: object) -> "Model":
        """The same tensors under a cfg in which these layers have another value for one key."""
        text = cfg.edit(self.net.text, [(layer.section, {key: value}) for layer in layers])
        return replace(self, net=parse_network(text, self.net.file))


@dataclass(frozen=True)
class Trial:
    description: str
    model: Model
    # Where the tensors belong. If this is given, they count as placed by order alone.
    right_order: Mapping[int, Params] = field(default_factory=dict)


def read_model(file: Path, cfg_file: Path) -> Model:
    net = read_network(cfg_file)
    if file.suffix == ".weights":
        params = read_params(WeightsFile(file), net)
    else:
        params = from_checkpoint(load_checkpoint(file), net, SourceRequest(file)).params
    # Keys of no known code base, so that only the statistics can decide.
    renamed = {}
    for index, own in params.items():
        was_added = is_helper(title(net, net.layers[index]))
        renamed[index] = replace(own, keys={} if was_added else {"kernel": f"m{index}.weight"})
    return Model(net, renamed)


def judge(trial: Trial) -> tuple[str, str]:
    """Return one of OUTCOMES and the reason, as `convert` would decide from the statistics."""
    net = trial.model.net
    source = Source(net, dict(trial.model.params))
    if trial.right_order:
        source.checkpoint = Checkpoint(Path("planted.pth"), "", {}, {}, {}, {})
        source.movable = [layer.index for layer in trial.model.own_layers]
    request = SourceRequest(std=(1.0,), bgr=False)
    examine_statistics(source, request, Scaling.stated(request, net.shape[0]))
    if source.differences:
        return "refused", source.differences[0].message
    is_in_order = _order(source.params) == _order(trial.right_order or trial.model.params)
    if source.questions:
        question = source.questions[0].partition(" Pass ")[0]
        return "asked", f"in {'the right' if is_in_order else 'a wrong'} order; {question}"
    if _order(source.params) == _order(trial.model.params):
        return "accepted", source.audit
    if is_in_order:
        return "repaired", source.audit
    return "misordered", "IN ANOTHER WRONG ORDER"


def _order(params: Mapping[int, Params]) -> dict[int, str]:
    return {index: own.key for index, own in params.items()}


def correct(model: Model, rng: random.Random) -> Iterator[Trial]:
    yield Trial("as it is", model)


def correct_and_placed_by_order(model: Model, rng: random.Random) -> Iterator[Trial]:
    yield Trial("as it is", model, model.params)


def with_weak_statistics(model: Model, rng: random.Random) -> Iterator[Trial]:
    """The correct model, with statistics from other kinds of image or from short training."""
    shape = at_small_size(model.net).shape
    scenes = find_images([shipped("images/scenes")])
    drawings = np.vstack([to_input(fit(path, shape)[0]) for path in scenes])
    trainings = [
        ("noise", noise(shape), None),
        ("drawings", torch.from_numpy(drawings), None),
        ("two-tone images", photos(shape).round(), None),
        (f"{SHORT_TRAINING} steps", photos(shape), SHORT_TRAINING),
    ]
    for name, images, steps in _shuffled(trainings, rng):
        yield Trial(name, _retrained(model, images, steps))


def _retrained(model: Model, images: torch.Tensor, steps: int | None) -> Model:
    params = {index: copy.deepcopy(scaled_back(own)) for index, own in model.params.items()}
    module = Darknet(at_small_size(model.net), params)  # it shares their arrays
    recalibrated(module, images, steps=steps)
    return replace(model, params=params)


def swapped_twins(model: Model, rng: random.Random) -> Iterator[Trial]:
    pairs = itertools.combinations(model.own_layers, 2)
    twins = [(a.index, b.index) for a, b in pairs if a.arrays == b.arrays]
    for a, b in _shuffled(twins, rng):
        # The keys stay where they are, or the numbers in them would give the swap away.
        in_a = replace(model.params[b], keys=model.params[a].keys)
        in_b = replace(model.params[a], keys=model.params[b].keys)
        swapped = replace(model, params=model.params | {a: in_a, b: in_b})
        yield Trial(f"layers {a} and {b}", swapped, model.params | {a: in_b, b: in_a})


def swapped_twins_with_weak_statistics(model: Model, rng: random.Random) -> Iterator[Trial]:
    for weak in with_weak_statistics(model, rng):
        for swap in itertools.islice(swapped_twins(weak.model, rng), 1):
            yield replace(swap, description=f"{weak.description}, {swap.description}")


def reversed_concatenations(model: Model, rng: random.Random) -> Iterator[Trial]:
    """Each route that a trained batch norm follows, with its inputs in the opposite order."""
    upstream: set[int] = set()
    for layer in reversed(model.net.layers):
        own = model.params.get(layer.index)
        if layer.index in upstream or (own and has_statistics(own)):
            upstream.update(layer.input_indices)
    routes = [x for x in model.net.layers if x.kind == "route" and x.index in upstream]
    joins = [route for route in routes if route.input_indices != route.input_indices[::-1]]
    for route in _shuffled(joins, rng):
        backwards = ",".join(map(str, route["layers"][::-1]))
        yield Trial(str(route), model.edited([route], "layers", backwards))


def _activated_layers(model: Model) -> list[Layer]:
    """The layers that have the commonest of ACTIVATIONS, up to the last trained batch norm.

    Helper layers do not count: their activations spell out other operations, such as box decoding.
    """
    trained = [index for index, own in model.params.items() if has_statistics(own)]
    last_trained = max(trained, default=0)
    groups = defaultdict(list)
    for layer in model.own_layers:
        if layer.index <= last_trained and layer.options.get("activation") in ACTIVATIONS:
            groups[layer["activation"]].append(layer)
    return max(groups.values(), key=len, default=[])


def _other_activations(model: Model, layers: list[Layer], rng: random.Random) -> Iterator[Trial]:
    for name in _shuffled(list(ACTIVATIONS), rng):
        if layers and name != layers[0]["activation"]:
            description = f"{name} for {layers[0]['activation']}"
            yield Trial(description, model.edited(layers, "activation", name))


def another_activation_everywhere(model: Model, rng: random.Random) -> Iterator[Trial]:
    return _other_activations(model, _activated_layers(model), rng)


def another_activation_in_the_first_half(model: Model, rng: random.Random) -> Iterator[Trial]:
    layers = _activated_layers(model)
    return _other_activations(model, layers[: len(layers) // 2], rng)


def one_activation_left_out(model: Model, rng: random.Random) -> Iterator[Trial]:
    for layer in _shuffled(_activated_layers(model), rng):
        yield Trial(str(layer), model.edited([layer], "activation", "linear"))


def _plain_heads(model: Model) -> list[Layer]:
    """The [yolo] and [region] heads that one of the model's own convolutions feeds."""
    feeders = {layer.index for layer in model.own_layers if layer.kind == "convolutional"}
    heads = [head for head in model.net.heads if head.kind in ("yolo", "region")]
    return [head for head in heads if head.input_indices[0] in feeders]


def _layouts(head: Layer) -> dict[str, np.ndarray]:
    """Other orders of the filters before a head, by name."""
    entries = np.arange(head.inputs[0][0]).reshape(len(head["mask"]), -1)
    boxes, objectness, classes = np.split(entries, [4, 5], axis=1)
    return {
        "objectness last": np.hstack([boxes, classes, objectness]).ravel(),
        "objectness first": np.hstack([objectness, boxes, classes]).ravel(),
        "anchors innermost": entries.T.ravel(),
        "all boxes first": np.concatenate([boxes, objectness, classes], axis=None),
        "all boxes last": np.concatenate([objectness, classes, boxes], axis=None),
    }


def other_head_layouts(model: Model, rng: random.Random) -> Iterator[Trial]:
    heads = _plain_heads(model)
    if not heads:
        return
    for name in _shuffled(list(_layouts(heads[0])), rng):
        params = dict(model.params)
        for head in heads:
            own = params[head.input_indices[0]]
            order = _layouts(head)[name]
            arrays = {key: array[order] for key, array in own.arrays.items()}
            params[head.input_indices[0]] = replace(own, arrays=arrays)
        yield Trial(name, replace(model, params=params))


def _rejoined_head_input(model: Model, order: str) -> Iterator[Trial]:
    """The last head's input is cut in halves and joined again, with batch norms and fused."""
    if model.net.layers[-1] not in _plain_heads(model):
        return
    feeder = model.net.layers[-2]
    routes = [
        "[route]\nlayers=-1\ngroups=2\ngroup_id=0\n",
        "[route]\nlayers=-2\ngroups=2\ngroup_id=1\n",
        f"[route]\nlayers={order}\n",
    ]
    before, section, after = model.net.text.rpartition(f"[{feeder.section.name}]")
    net = parse_network(before + "".join(routes) + section + after, model.net.file)
    params = dict(model.params)
    params[feeder.index + len(routes)] = params.pop(feeder.index)
    yield Trial("with batch norms", Model(net, params))
    fused = {index: own.fused() if own.normalised else own for index, own in params.items()}
    yield Trial("fused", Model(net, fused))


def concatenation_before_a_head(model: Model, rng: random.Random) -> Iterator[Trial]:
    return _rejoined_head_input(model, "-2,-1")


def reversed_concatenation_before_a_head(model: Model, rng: random.Random) -> Iterator[Trial]:
    return _rejoined_head_input(model, "-1,-2")


def _shuffled(items: list, rng: random.Random) -> list:
    return rng.sample(items, len(items))


CASES: dict[str, Callable[[Model, random.Random], Iterator[Trial]]] = {
    "Correct": correct,
    "Correct, placed by order alone": correct_and_placed_by_order,
    "Correct, with weak statistics": with_weak_statistics,
    "Correct, with a concatenation before a head": concatenation_before_a_head,
    "Two twins swapped": swapped_twins,
    "Two twins swapped, with weak statistics": swapped_twins_with_weak_statistics,
    "A concatenation reversed": reversed_concatenations,
    "A concatenation reversed before a head": reversed_concatenation_before_a_head,
    "Another activation in every layer": another_activation_everywhere,
    "Another activation in the first half": another_activation_in_the_first_half,
    "One activation left out": one_activation_left_out,
    "Another layout of the heads": other_head_layouts,
}


def find_pairs(paths: list[Path]) -> list[tuple[Path, Path]]:
    """Return each model's file with its cfg."""
    files = [path for path in paths if not path.is_dir()]
    if len(files) % 2 or any(path.suffix != ".cfg" for path in files[1::2]):
        raise BadInput("Expected a .cfg file after each checkpoint or .weights file.")
    pairs = list(zip(files[::2], files[1::2], strict=True))
    for folder in filter(Path.is_dir, paths):
        for cfg_file in sorted(folder.rglob("*.cfg")):
            beside = [cfg_file.with_suffix(suffix) for suffix in SUFFIXES]
            if found := list(filter(Path.exists, beside)):
                pairs.append((found[0], cfg_file))
    if not pairs:
        raise BadInput("Found no cfg with a .weights, .pth or .pt file of the same name beside it.")
    return pairs


def measure(
    pairs: list[tuple[Path, Path]], trials: int, seed: int, only: str = ""
) -> dict[str, Counter[str]]:
    """Print each trial's outcome, and return how often each case had each outcome."""
    counts = {case: Counter[str]() for case in CASES if only.lower() in case.lower()}
    for file, cfg_file in pairs:
        model = read_model(file, cfg_file)
        for case in counts:
            # A generator for each case, so that its trials do not depend on what else is run.
            planted = CASES[case](model, random.Random(seed))
            for trial in itertools.islice(planted, trials):
                outcome, reason = judge(trial)
                counts[case][outcome] += 1
                print(file.name, case, trial.description, outcome, reason, sep=" | ", flush=True)
    return counts


def table(counts: Mapping[str, Counter[str]]) -> str:
    """Return the counts as Markdown."""
    rows = [["Case", "Trials", *map(str.capitalize, OUTCOMES)]]
    rows.append(["---"] * len(rows[0]))
    for case, outcomes in counts.items():
        if outcomes:
            rows.append([case, outcomes.total(), *(outcomes[name] for name in OUTCOMES)])
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--trials", type=int, default=4, help="at most, of each case and model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    arguments = parser.parse_args()
    try:
        pairs = find_pairs(arguments.paths)
        counts = measure(pairs, arguments.trials, arguments.seed, arguments.only)
    except BadInput as error:
        parser.error(str(error))
    print(f"\n{table(counts)}")


if __name__ == "__main__":
    main()
