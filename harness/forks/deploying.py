"""The cfg that we write for the user to deploy."""

from collections.abc import Sequence
from dataclasses import replace

from harness.forks.fork import Fork
from harness.forks.known import HANK
from harness.forks.support import able_forks
from harness.forks.text import cfg_objections
from harness.forks.tidy import tidied
from harness.formats import cfg
from harness.formats.names import dump_names
from harness.formats.network import Network, parse_network
from harness.formats.signature import signed


def is_tidy(net: Network, letterboxed: str = "") -> bool:
    """Whether every fork that has the network's layers takes its text, and fits images right.

    `letterboxed` names the model's code base, if that is known to train on letterboxed images.
    """
    if letterboxed and not net.states_fit:
        return False
    return not any(cfg_objections(net, fork) for fork in able_forks(net))


def with_clean_cfg(
    net: Network,
    forks: Sequence[Fork] | None = None,
    letterboxed: str = "",
    labels: Sequence[str] = (),
) -> Network:
    """Return the network with its cfg as we write it: tidied, and signed with `labels`.

    It is tidied for `forks`, or else for all that have its layers. `letterboxed` is as for
    `is_tidy`.
    """
    if letterboxed and not net.states_fit:  # the newer forks would stretch
        net = parse_network(cfg.edit(net.text, [(net.section, {"letter_box": 1})]), net.file)
    text = tidied(net, able_forks(net) if forks is None else forks)
    return parse_network(signed(text, dump_names(labels)), net.file)


def training_readers(net: Network, target: Fork | None = None) -> list[Fork]:
    """Return the forks that a cfg for training is tidied for.

    hank-ai's parser stops at keys that the others train with. So it counts, and those keys are
    removed, only if it is the `target`.
    """
    return [target] if target else [fork for fork in able_forks(net) if fork != HANK]


def renamed(net: Network, file: str) -> Network:
    """Return the same network, for messages that point into another file."""
    return replace(net, file=file, layers=[replace(layer, file=file) for layer in net.layers])


def second_cfg_note(users: Network, converted: Network, path: str | None) -> str:
    """Return a note on why the weights come with a cfg of ours, at `path`, beside the user's."""
    if len(converted.weighted) != len(users.weighted):
        problem = f"The weights need a layer that {users.file} lacks, so they do NOT fit it."
        if path:
            return f"{problem} Deploy them with {path}."
        return f"{problem} With -o, a cfg that has it is written too."
    if converted is not users:
        return f"Use the weights with {path}, which has the changes for training."
    for fork in able_forks(users):
        if objections := cfg_objections(users, fork):
            reason = objections[0].message
            return f"Deploy the weights with {path}, a clean copy that more forks load. {reason}"
    return f"Deploy the weights with {path}, which has letter_box=1, as in training."
