"""What a pickled model records about its modules."""

from harness.checkpoint.load import Checkpoint
from harness.checkpoint.unpickle import attributes


def pickled_eps(checkpoint: Checkpoint, keys: dict[str, str]) -> float | None:
    module = checkpoint.modules.get(keys.get("variance", "?").rpartition(".")[0])
    eps = attributes(module).get("eps")
    return eps if isinstance(eps, float) else None
