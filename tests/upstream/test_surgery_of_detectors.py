"""Surgery on torchvision's and ultralytics' detectors, and then a step of their own training."""

import pytest
import torch
from torchvision import models
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.nn import tasks

import harness
from tests.support.seeded import photos
from tests.support.surgery import changed, copied, refused, shapes

SIDE = 64
X = photos((3, SIDE, SIDE), 2)
X4 = torch.cat([X, X[:, :1]], 1)
SMALL = {"min_size": SIDE, "max_size": SIDE}
FEW_REGIONS = {"rpn_post_nms_top_n_test": 4, "rpn_post_nms_top_n_train": 4}
TORCHVISION = {
    "fasterrcnn_mobilenet_v3_large_fpn": SMALL | FEW_REGIONS,
    "maskrcnn_resnet50_fpn": SMALL | FEW_REGIONS,
    "retinanet_resnet50_fpn": SMALL,
    "fcos_resnet50_fpn": SMALL,
    "ssdlite320_mobilenet_v3_large": {},
}


def torchvision_detector(name, classes):
    torch.manual_seed(0)
    return models.get_model(name, weights_backbone=None, num_classes=classes, **TORCHVISION[name])


def step(model, loss):
    """One step of gradient descent. Returns the keys of the tensors that it moved."""
    before = {key: tensor.clone() for key, tensor in model.named_parameters()}
    assert loss.isfinite()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    return changed(model, before)


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvisions_detectors_train_with_other_classes_and_channels(name):
    model = torchvision_detector(name, 11).requires_grad_(False)
    before = copied(model)
    harness.set_classes(model, 4, keep=[0, 7])
    assert shapes(model) == shapes(torchvision_detector(name, 4))
    heads = [key for key in changed(model, before) if key.endswith("bias")]
    harness.set_input_channels(model, 4)
    target = {
        "boxes": torch.tensor([[8.0, 8, 48, 56]]),
        "labels": torch.tensor([3]),
        "masks": torch.ones(1, SIDE, SIDE, dtype=torch.uint8),
    }
    moved = step(model, sum(model.train()(list(X4), [target] * 2).values()))
    assert set(heads) & set(moved)
    assert len(model.eval()(list(X4))) == 2


def test_faster_rcnn_keeps_a_class_its_boxes_and_the_background():
    model = torchvision_detector("fasterrcnn_mobilenet_v3_large_fpn", 11)
    predictor = model.roi_heads.box_predictor
    features = torch.rand(5, 1024)
    scores, boxes = predictor(features)
    refused(harness.set_classes, model, keep=[7, 2], match="background")
    refused(harness.drop_classifier, model, match="found a detector")
    harness.set_classes(model, keep=[0, 7, 2])
    torch.testing.assert_close(predictor(features)[0], scores[:, [0, 7, 2]])
    torch.testing.assert_close(
        predictor(features)[1], boxes.view(5, 11, 4)[:, [0, 7, 2]].flatten(1)
    )


def ultralytics_batch(name):
    batch = {
        "img": X4,
        "batch_idx": torch.tensor([0.0, 1]),
        "cls": torch.tensor([[2.0], [0]]),
        "bboxes": torch.tensor([[0.5, 0.5, 0.6, 0.7]] * 2),
        "masks": torch.ones(2, SIDE // 4, SIDE // 4),
        "sem_masks": torch.zeros(2, SIDE // 4, SIDE // 4),
        "keypoints": torch.full((2, 17, 3), 0.5),
    }
    if "obb" in name:
        batch["bboxes"] = torch.tensor([[0.5, 0.5, 0.6, 0.7, 0.1]] * 2)
    if "cls" in name:
        batch["cls"] = torch.tensor([2, 0])
    return batch


@pytest.mark.parametrize(
    "name",
    [
        "yolov8n",
        "yolov10n",
        "yolo11n",
        "yolo26n",
        "yolo26n-seg",
        "yolov8n-pose",
        "yolov8n-obb",
        "yolov8n-cls",
    ],
)
def test_ultralytics_models_train_with_other_classes_and_channels(name):
    torch.manual_seed(0)
    wrapper = YOLO(f"{name}.yaml")
    model = wrapper.model
    model.args = get_cfg()
    model.criterion = model.init_criterion()  # as after an earlier training step
    model.names = {number: f"old {number}" for number in model.names}
    before = copied(model)
    assert harness.set_classes(wrapper, 3, keep=[0]) is wrapper
    heads = [key for key in changed(model, before) if key.endswith("bias")]
    harness.set_input_channels(model, 4)
    assert model.names == {0: "old 0", 1: "class 1", 2: "class 2"}
    rebuilt = type(model)(model.yaml, ch=model.yaml["channels"], verbose=False)
    for attribute in ("nc", "no"):
        assert getattr(model.model[-1], attribute, 0) == getattr(rebuilt.model[-1], attribute, 0)
    assert [shapes(model)[key] for key in heads] == [shapes(rebuilt)[key] for key in heads]
    assert shapes(model)["model.0.conv.weight"] == shapes(rebuilt)["model.0.conv.weight"]
    loss, _ = model.train()(ultralytics_batch(name))
    assert set(heads) <= set(step(model, loss.sum()))


def test_a_yolov8_keeps_its_boxes_and_the_scores_of_kept_classes():
    model = tasks.DetectionModel("yolov8n.yaml", verbose=False).eval()
    for branch in model.model[-1].cv3:
        branch[-1].bias.data.normal_()
    old = model(X)[0]
    new = harness.set_classes(model, 3, keep=[17, 2])(X)[0]
    torch.testing.assert_close(new[:, :6], old[:, [0, 1, 2, 3, 4 + 17, 4 + 2]])
    assert new[:, 6].max() < 1e-4


def test_rtdetr_trains_with_other_classes():
    def build(classes):
        return tasks.RTDETRDetectionModel("yolov8n-rtdetr.yaml", nc=classes, verbose=False)

    model = build(80)
    model.nc = 80  # as its trainer sets it
    harness.set_classes(model, 3)
    assert shapes(model) == shapes(build(3))
    loss, _ = model.train()(ultralytics_batch("rtdetr") | {"img": photos((3, 128, 128), 2)})
    assert "model.22.enc_score_head.bias" in step(model, loss.sum())


def test_a_model_that_takes_its_classes_from_text_is_refused():
    model = tasks.WorldModel("yolov8n-worldv2.yaml", verbose=False)
    refused(harness.set_classes, model, 3, match="its own set_classes")
