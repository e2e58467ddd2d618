import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from toolkit.cli import main
from toolkit.engine import DefaultTrainer
from toolkit.utils import UserError
from toolkit_detection import CocoEvaluator, Shapes, coco_json
from toolkit_detection.mirroring import fuse
from toolkit_detection.misses import match
from toolkit_detection.samples import EvaluationSamples

IDS = {"disc": 40, "block": 7}  # sparse, and not in the order of the training data's classes


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    words = ["OUTPUT_DIR", str(folder), "DATALOADER.NUM_WORKERS", "0", "MODEL.DEVICE", "cpu"]
    assert main(["train", "--config-file", "detection/smoke", *words]) == 0
    return folder / "model_final.pth"


@pytest.fixture
def photos(write_coco, tmp_path):
    """Shapes at three times the trained size. Every other file is stored on its side."""
    (tmp_path / "data").mkdir()
    images, annotations = [], []
    for index in range(12):
        image, target = Shapes(12, 192, seed=2)[index]
        boxes, exif = target["boxes"].tolist(), Image.Exif()
        if index % 2:
            image, exif[ExifTags.Base.Orientation] = image.transpose(Image.Transpose.TRANSPOSE), 5
            boxes = [[top, left, bottom, right] for left, top, right, bottom in boxes]
        number = 1000 - 7 * index
        image.save(tmp_path / f"data/{number:06}.png", exif=exif)
        sizes = {"width": image.width, "height": image.height}
        images.append({"id": number, "file_name": f"{number:06}.png", **sizes})
        for (left, top, right, bottom), label in zip(boxes, target["labels"], strict=True):
            annotations.append(
                {
                    "image_id": number,
                    "category_id": IDS[Shapes.classes[label]],
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top) * 0.7,
                    "iscrowd": int(len(annotations) == 3),
                }
            )
    entry = write_coco(images, annotations, {0: "unused", **{n: name for name, n in IDS.items()}})
    entry["ARGS"]["exif"] = "stored"
    return entry


def official(annotations, results, **params):
    truth = COCO(annotations)
    scoring = COCOeval(truth, truth.loadRes(str(results)), "bbox")
    vars(scoring.params).update(params)
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return scoring.stats


@pytest.mark.parametrize("flip", [False, True])
def test_the_metrics_are_pycocotools_on_the_users_own_file(
    config, checkpoint, photos, tmp_path, flip
):
    words = ["MODEL.WEIGHTS", checkpoint, "DATASETS.TEST", [photos], "TEST.FLIP", flip]
    metrics = DefaultTrainer.test(config(*words))["coco_json"]
    folder = tmp_path / "run/eval/coco_json"
    results, annotations = folder / "coco_results.json", photos["ARGS"]["annotations"]
    stats = official(annotations, results)
    expected = {"AP": stats[0], "AP50": stats[1], "AP75": stats[2], "APm": stats[4], "AR": stats[8]}
    expected |= {
        f"AP/{name}": official(annotations, results, catIds=[n])[0] for name, n in IDS.items()
    }
    assert metrics == pytest.approx(expected | {"num_samples": 12}, abs=1e-12)
    assert metrics["AP50"] > 0.6
    assert official(folder / "coco_annotations.json", results) == pytest.approx(stats)
    pixels = np.array(Image.open(folder / "worst_misses.png"))
    assert (pixels == (0, 0, 255)).all(2).any() or (pixels == (0, 128, 0)).all(2).any()


def test_detections_do_not_depend_on_the_batch(config, checkpoint, photos, tmp_path):
    texts = set()
    for size in 1, 5:
        words = ["MODEL.WEIGHTS", checkpoint, "DATASETS.TEST", [photos], "TEST.IMS_PER_BATCH", size]
        DefaultTrainer.test(config(*words))
        texts.add((tmp_path / "run/eval/coco_json/coco_results.json").read_text())
    assert len(texts) == 1


def test_a_class_that_training_lacks_is_refused_before_training(config, write_coco):
    image = {"id": 1, "file_name": "a.png", "width": 32, "height": 32}
    data = write_coco(
        [image], [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9]}], {1: "Disc"}
    )
    with pytest.raises(UserError, match=r"lacks, such as 'Disc'.*Did you mean disc"):
        DefaultTrainer(config("DATASETS.TEST", [data]))


def test_a_part_of_the_training_files_can_be_held_out(config, photos):
    words = ["DATASETS.TRAIN", [photos], "DATASETS.TEST", [], "DATASETS.VAL_FRACTION", 0.25]
    logged = ["TENSORBOARD.ENABLED", True, "TENSORBOARD.IMAGES", True]
    trainer = DefaultTrainer(config(*words, "SOLVER.MAX_ITER", 1, *logged))
    assert len(trainer.train_dataset) == 9 and trainer.train()["held_out"]["num_samples"] == 3


def detections(*rows):
    table = torch.tensor(rows, dtype=torch.float32).view(-1, 6)
    return {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5].long()}


def test_perfect_and_absent_detections_and_too_many_objects(config, write_coco, caplog):
    image = {"id": "a", "file_name": "a.png", "width": 32, "height": 32}
    boxes = [{"image_id": "a", "category_id": 0, "bbox": [x, 1, 9, 9]} for x in (1, 15)]
    dataset = coco_json(**write_coco([image], boxes, {0: "cat"})["ARGS"])
    _, target = EvaluationSamples(dataset, ["dog", "cat"], (32, 32), "")[0]
    both = detections([1, 1, 10, 10, 0.9, 1], [15, 1, 24, 10, 0.8, 1], [1, 1, 5, 5, 1, 0])
    for found, limit, expected in (both, 100, 1), (detections(), 100, 0), (both, 1, 51 / 101):
        assert not caplog.text
        cfg = config("DETECTION.MAX_DETECTIONS", limit)
        evaluator = CocoEvaluator(cfg, ["dog", "cat"], dataset, "cats")
        evaluator.reset()
        evaluator.process((None, [target]), [found])
        metrics = evaluator.evaluate()
        assert metrics["AP"] == metrics["AP/cat"] == pytest.approx(expected)
    assert "Raise DETECTION.MAX_DETECTIONS" in caplog.text


def test_misses_and_false_detections():
    target = {
        "boxes": [[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 90, 50]],
        "labels": [0, 1, 0],
        "iscrowd": [False, False, True],
        "difficult": [False] * 3,
    }
    repeated, right, wrong_class = (
        [0, 0, 10, 9, 0.7, 0],
        [0, 0, 9, 9, 0.8, 0],
        [20, 0, 30, 10, 1, 0],
    )
    found = detections(repeated, right, wrong_class, [20, 0, 30, 10, 0.4, 1], [50, 5, 55, 9, 1, 0])
    assert match(target, found, 0.5) == ([1], [2, 0], [1])


def test_two_views_vote():
    first = detections([0, 0, 10, 10, 0.6, 0], [50, 0, 60, 10, 0.7, 0])
    fused = fuse([first, detections([2, 0, 10, 10, 0.2, 0], [0, 0, 10, 10, 0.1, 1])], 0.5, 2)
    torch.testing.assert_close(
        fused, detections([0.5, 0, 10, 10, 0.4, 0], [50, 0, 60, 10, 0.35, 0])
    )
    assert len(fuse([detections(), detections()], 0.5, 2)["boxes"]) == 0


def test_predict_writes_what_evaluation_scores(checkpoint, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    for index in range(3):
        Shapes(24, seed=1)[index][0].save(tmp_path / f"in/{index:04}.png")
    (tmp_path / "in/0099.png").write_text("no image")
    command = ["predict", str(checkpoint), str(tmp_path / "in"), "--device", "cpu"]
    assert main([*command, "--output", str(tmp_path / "out.json"), "--draw"]) == 2
    assert "0099.png" in capsys.readouterr().err
    written = json.loads((tmp_path / "out.json").read_text())
    scored = json.loads((checkpoint.parent / "shapes/coco_results.json").read_text())
    assert written and [{key: entry[key] for key in scored[0]} for entry in written] == [
        entry for entry in scored if entry["image_id"] < 3
    ]
    assert {(e["category_id"], e["category_name"]) for e in written} == {(1, "disc"), (2, "block")}
    drawn, plain = (np.array(Image.open(tmp_path / f"{d}/0001.png")) for d in ("out_drawn", "in"))
    assert drawn.shape == plain.shape and (drawn != plain).any()

    (tmp_path / "in/0099.png").unlink()
    assert main(command) == 0 and "0001.png: " in capsys.readouterr().out
    assert main([*command, "--output", str(tmp_path / "folder")]) == 0
    assert json.loads((tmp_path / "folder/coco_results.json").read_text()) == written
    for wrong in ["--output", str(checkpoint)], ["--draw"], ["--top", "2"]:
        assert main([*command, *wrong]) == 2
