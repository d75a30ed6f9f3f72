"""On the way back, one PyTorch tensor may stand for several layers, each with its own copy."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from harness.formats.params import Params, rescaled

Memory = tuple[int, torch.Size]


def memory(tensor: Tensor) -> Memory:
    """Identify a tensor by its memory, which two keys of a state dict may share."""
    return tensor.data_ptr(), tensor.shape


def at_one_scale(
    params: dict[int, Params], own: dict[int, Params], state: dict[str, Tensor]
) -> dict[int, Params]:
    """Bring the copies of each shared kernel to one scale, without changing what they compute.

    Our files scale each filter by a power of two that depends on its batch norm. So the copies of
    a kernel that comes before several batch norms differ, although nothing has trained them.
    """
    users = defaultdict(list)
    for index in params:
        if (key := own[index].keys.get("kernel")) in state:
            users[memory(state[key])].append(index)
    scaled = dict(params)
    for indices in users.values():
        # A copy without a batch norm cannot be scaled, so it sets the scale.
        first, *others = sorted(indices, key=lambda index: params[index].normalised)
        for index in others:
            if params[index].normalised:
                scaled[index] = rescaled(params[index], _factors(params[index], params[first]))
    return scaled


def _factors(copy: Params, wanted: Params) -> np.ndarray:
    """Return the power of two that takes each filter nearest to the wanted one's size."""
    with np.errstate(all="ignore"):
        doublings = np.round(np.log2(_filter_sizes(wanted) / _filter_sizes(copy)))
    return np.exp2(np.nan_to_num(doublings, posinf=0, neginf=0)).astype(np.float32)


def _filter_sizes(params: Params) -> np.ndarray:
    kernel = params.arrays["kernel"]
    return np.abs(kernel).reshape(len(kernel), -1).max(1)
