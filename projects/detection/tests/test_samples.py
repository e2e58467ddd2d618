import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

from toolkit.cli import main
from toolkit.utils import UserError
from toolkit_detection import DetectionTask
from toolkit_detection.augmentation import Augmentations
from toolkit_detection.drawing import class_colour
from toolkit_detection.samples import EvaluationSamples, TrainingSamples, scaled


class Listed(list):
    classes = ("a", "b")


def one_block(**target):
    image = Image.new("L", (80, 60))
    image.paste(255, (10, 20, 40, 36))
    return Listed([(image, {"boxes": [[10, 20, 40, 36]], "labels": [1], **target})])


def samples(cfg, dataset):
    return TrainingSamples(dataset, ["b", "a"], (90, 150), Augmentations(cfg))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomHorizontalFlip", {"p": 1}),
        ("RandomVerticalFlip", {"p": 1}),
        ("RandomCrop", {"size": 80}),
        ("RandomAffine", {"degrees": 0, "translate": [0.1, 0.1], "scale": [0.7, 1.2]}),
        ("RandomRotation", {"degrees": [90, 90], "expand": True}),
        ("RandomZoomOut", {"side_range": [1, 2], "p": 1}),
        ("RandomShortestSize", {"min_size": [40, 100]}),
        ("ConvertBoundingBoxFormat", {"format": "CXCYWH"}),
        ("RandomApply", {"transforms": [{"NAME": "RandomHorizontalFlip"}], "p": 1}),
        ("Grayscale", {}),
        ("SanitizeBoundingBoxes", {}),
    ],
)
def test_boxes_move_with_the_pixels(config, name, arguments):
    dataset = samples(
        config("INPUT.AUGMENTATIONS", [{"NAME": name, "ARGS": arguments}]), one_block()
    )
    torch.manual_seed(0)
    for _ in range(5):
        pixels, target = dataset[0]
        rows, columns = (pixels[2] > 128).nonzero().T.tolist()
        block = [min(columns), min(rows), max(columns) + 1, max(rows) + 1]
        assert target["boxes"][0].tolist() == pytest.approx(block, abs=1.1)
        assert target["labels"].tolist() == [0]


def test_training_leaves_out_crowds_and_empty_boxes_and_cuts_the_rest(config):
    boxes = [[0, 0, 9, 9], [5, 5, 5, 9], [90, 0, 99, 9], [60, -8, 99, 20]]
    dataset = one_block(boxes=boxes, labels=[1, 1, 1, 0], iscrowd=[1, 0, 0, 0])
    _, target = samples(config("INPUT.AUGMENTATIONS", []), dataset)[0]
    assert target["boxes"].tolist() == [[90, 0, 120, 30]] and target["labels"].tolist() == [1]


def test_torchvisions_boxes_are_read_in_their_own_format(config):
    boxes = tv_tensors.BoundingBoxes([[10, 20, 30, 16]], format="XYWH", canvas_size=(60, 80))
    _, target = samples(config("INPUT.AUGMENTATIONS", []), one_block(boxes=boxes))[0]
    assert target["boxes"].tolist() == [[15, 30, 60, 54]]


def test_a_label_beyond_the_classes_is_refused(config):
    with pytest.raises(UserError, match="an index into `classes`, from 0"):
        samples(config(), one_block(labels=[2]))[0]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("horizontal_flip", "does not move boxes"),
        ("cutmix", "does not move boxes"),
        ("RandAugment", "cannot take an image with its boxes"),
        ({"NAME": "Normalize", "ARGS": {"mean": [0.5], "std": [0.5]}}, "Normalize"),
        ("ToPILImage", "must leave the image a uint8 tensor"),
        ("RandomHorizontalFlop", "RandomHorizontalFl"),
    ],
)
def test_an_augmentation_that_would_lose_the_boxes_is_refused(config, entry, message):
    with pytest.raises(UserError, match=message):
        samples(config("INPUT.AUGMENTATIONS", [entry]), one_block())[0]


def test_scaling_keeps_the_shape_within_both_limits():
    for given, expected in ((48, 64), (80, 107)), ((64, 48), (107, 80)), ((10, 100), (13, 133)):
        assert scaled(torch.zeros(3, *given, dtype=torch.uint8), (80, 133)).shape[1:] == expected


def test_preview_draws_the_boxes(tmp_path):
    assert main(["preview", "--config-file", "detection/smoke", "-o", str(tmp_path / "p.png")]) == 0
    pixels = np.array(Image.open(tmp_path / "p.png"))
    assert all((pixels == class_colour(label)).all(2).sum() > 60 for label in (0, 1))


def test_an_evaluation_batch_is_drawn_like_a_training_batch(config):
    cfg = config("INPUT.AUGMENTATIONS", [])
    task = DetectionTask(cfg, {"classes": ["b", "a"], "num_classes": 2, "shorter_side": 90})
    both = samples(cfg, one_block()), EvaluationSamples(one_block(), task.classes, task.limits, "")
    trained, scored = (task.draw_batch(each.collate([each[0]]))[0] for each in both)
    assert torch.equal(trained, scored) and not torch.equal(scored, both[1][0][0])
