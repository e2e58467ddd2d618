import json

import pytest
from PIL import Image

from toolkit.config import load_config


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
