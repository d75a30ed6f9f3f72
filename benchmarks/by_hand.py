"""The baseline: what people write themselves. `convert IN OUT` or `infer IN IMAGE...`."""

import sys

import numpy as np
import torch


def convert(source, output):
    state = torch.load(source, weights_only=True)
    with open(output, "wb") as file:
        np.array([0, 2, 0, 0, 0], np.int32).tofile(file)
        keys = list(state)
        for i, key in enumerate(keys):
            if state[key].ndim == 4:
                order = (1, 0) if "conv_out" in key else (2, 1, 3, 4, 0)
                for step in order:
                    state[keys[i + step]].numpy().tofile(file)


def infer(source, *paths):
    import cv2

    from tests.support.detectors import YoloV3

    model = torch.nn.DataParallel(YoloV3(), []).eval()
    model.load_state_dict(torch.load(source, weights_only=True))
    with torch.no_grad():
        for path in paths:
            pixels = cv2.resize(cv2.imread(path, cv2.IMREAD_COLOR_RGB), (608, 608))
            model.module(torch.from_numpy(pixels).permute(2, 0, 1)[None].contiguous() / 255)


if __name__ == "__main__":
    {"convert": convert, "infer": infer}[sys.argv[1]](*sys.argv[2:])
