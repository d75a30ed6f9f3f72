"""Train the demo detector on generated scenes, and write its checkpoint and sample scenes.

Run from the project's root: python scripts/train_demo.py
"""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from harness.sample.model import ShapesYolo

SIZE, STEPS, BATCH = 192, 2500, 12
Shape = tuple[int, int, int, int]  # class, centre x, centre y, radius


def scene(rng: np.random.Generator) -> tuple[np.ndarray, list[Shape]]:
    """A few shapes that do not touch, on a soft background."""
    corners = rng.integers(0, 110, (3, 3, 3), dtype=np.uint8)
    image = cv2.resize(corners, (SIZE, SIZE), interpolation=cv2.INTER_CUBIC)
    shapes: list[Shape] = []
    for _ in range(6):
        kind, r = int(rng.integers(3)), int(rng.integers(11, 38))
        x, y = (int(v) for v in rng.integers(r, SIZE - r, 2))
        if any(max(abs(x - u), abs(y - v)) < r + s + 2 for _, u, v, s in shapes):
            continue
        colour = rng.permutation([rng.integers(190, 256), *rng.integers(40, 256, 2)]).tolist()
        if kind == 0:
            cv2.circle(image, (x, y), r, colour, -1, cv2.LINE_AA)
        elif kind == 1:
            cv2.rectangle(image, (x - r, y - r), (x + r, y + r), colour, -1)
        else:
            points = np.array([(x, y - r), (x - r, y + r), (x + r, y + r)])
            cv2.fillPoly(image, [points], colour, cv2.LINE_AA)
        shapes.append((kind, x, y, r))
    return image, shapes


def loss(model: ShapesYolo, images: Tensor, truths: list[list[Shape]]) -> Tensor:
    heads = [raw.unflatten(1, (2, 8)).permute(0, 1, 3, 4, 2) for raw in model(images)]
    targets = [torch.zeros_like(head) for head in heads]
    sides = np.array(model.anchors)[..., 0]
    for n, shapes in enumerate(truths):
        for kind, x, y, r in shapes:
            h, a = divmod(int(np.abs(np.log(2 * r / sides)).argmin()), 2)
            stride = SIZE // heads[h].shape[2]
            size = float(np.log(2 * r / sides[h, a]))
            row = [x % stride / stride, y % stride / stride, size, size, 1, *np.eye(3)[kind]]
            targets[h][n, a, y // stride, x // stride] = torch.tensor(row)
    found, wanted = (torch.cat([t.reshape(-1, 8) for t in ts]) for ts in (heads, targets))
    total = F.binary_cross_entropy_with_logits(found[:, 4], wanted[:, 4], reduction="sum")
    found, wanted = found[wanted[:, 4] > 0], wanted[wanted[:, 4] > 0]
    total += F.binary_cross_entropy_with_logits(found[:, 5:], wanted[:, 5:], reduction="sum")
    boxes = torch.cat([found[:, :2].sigmoid(), found[:, 2:4]], 1)
    return (total + 3 * F.l1_loss(boxes, wanted[:, :4], reduction="sum")) / len(images)


def main() -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = ShapesYolo()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, total_steps=STEPS)
    for step in range(STEPS):
        images, truths = zip(*(scene(rng) for _ in range(BATCH)), strict=True)
        value = loss(model, torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255, [*truths])
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {value.item():.2f}")
    torch.save(model.state_dict(), "harness/sample/shapes.pt")

    rng = np.random.default_rng(1)  # scenes that training never saw
    for n in range(4):
        cv2.imwrite(str(Path("images/scenes") / f"scene{n + 1}.png"), scene(rng)[0][..., ::-1])


if __name__ == "__main__":
    main()
