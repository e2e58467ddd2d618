import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from toolkit.config import load_config
from toolkit.data import DATASET_REGISTRY
from toolkit_detection import Shapes


@DATASET_REGISTRY.register()
class Outlined(Shapes):
    """Shapes with masks, and with a keypoint at the middle of their left and right edges."""

    keypoint_names = ("left", "right")

    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        boxes, masks = target["boxes"], []
        for corners, label in zip(
            boxes - torch.tensor([0, 0, 1, 1]), target["labels"], strict=True
        ):
            masks.append(Image.new("1", image.size))
            pen = ImageDraw.Draw(masks[-1])
            (pen.rectangle if label else pen.ellipse)(corners.tolist(), 1)
        middles = boxes[:, 1::2].mean(1, keepdim=True).expand(-1, 2)
        target["keypoints"] = torch.stack([boxes[:, ::2], middles], 2)
        target["masks"] = torch.tensor(np.array(masks)).view(-1, image.height, image.width)
        return image, target


@pytest.fixture
def config(tmp_path):
    """The smoke recipe with these overrides, in a folder of the test's."""

    def load(*overrides):
        quiet = ["DATALOADER.NUM_WORKERS", 0, "TENSORBOARD.ENABLED", False, "MODEL.DEVICE", "cpu"]
        return load_config("detection/smoke", ["OUTPUT_DIR", tmp_path / "run", *quiet, *overrides])

    return load


@pytest.fixture
def write_coco(tmp_path):
    """Writes a COCO file and black images of the stated sizes, and returns the dataset's entry."""

    def write(images, annotations, categories, name="data"):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        for image in images:
            if not (folder / image["file_name"]).exists():
                Image.new("RGB", (image["width"], image["height"])).save(
                    folder / image["file_name"]
                )
        content = {
            "info": {},
            "images": images,
            "annotations": [{"id": n, **entry} for n, entry in enumerate(annotations, 1)],
            "categories": [{"id": number, "name": kind} for number, kind in categories.items()],
        }
        (folder / "boxes.json").write_text(json.dumps(content))
        arguments = {"annotations": str(folder / "boxes.json"), "images": str(folder)}
        return {"NAME": "coco_json", "ARGS": arguments}

    return write
