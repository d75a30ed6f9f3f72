import torch
from ultralytics import YOLO

from harness.checkpoint.load import load_checkpoint
from harness.checkpoint.template import fill_template, rename_classes
from harness.checkpoint.write import write_pickle


def test_ultralytics_opens_its_pickled_model_after_we_have_filled_it(here):
    YOLO("yolov8n.yaml").save("old.pt")
    template = load_checkpoint("old.pt")
    key = "model.0.conv.weight"
    kernel = torch.rand(template.tensors[key].shape)
    fill_template(template, {key: kernel})
    write_pickle("new.pt", template.top)
    old, new = YOLO("old.pt"), YOLO("new.pt")
    assert repr(new.model) == repr(old.model)
    assert new.ckpt.keys() == old.ckpt.keys()
    assert new.model.state_dict()[key].equal(kernel)


def test_ultralytics_reads_the_new_class_names(here):
    YOLO("yolov8n.yaml").save("old.pt")
    template = load_checkpoint("old.pt")
    names = [f"thing {number}" for number in range(len(template.names))]
    rename_classes(template, names)
    write_pickle("new.pt", template.top)
    assert YOLO("new.pt").names == dict(enumerate(names))
