import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from toolkit.cli import main
from toolkit.data import DATASET_REGISTRY, ImageSpec, align
from toolkit.engine import DefaultTrainer
from toolkit.modeling import MODEL_REGISTRY
from toolkit.utils import UserError
from toolkit_detection import CocoEvaluator, DetectionTask, Shapes, coco_json
from toolkit_detection.masks import decode, encode, paste
from toolkit_detection.samples import EvaluationSamples
from toolkit_detection.views import merge

AS_VIEWED = ImageSpec((1, 1), 3, (0,), (1,))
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


def official(annotations, results, kind="bbox", **params):
    truth = COCO(annotations)
    scoring = COCOeval(truth, truth.loadRes(str(results)), kind)
    vars(scoring.params).update(params)
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return scoring.stats


@pytest.mark.parametrize("flip", [False, True])
def test_the_metrics_are_pycocotools_on_the_users_own_file(
    config, checkpoint, photos, tmp_path, flip
):
    words = ["MODEL.WEIGHTS", checkpoint, "DATASETS.TEST", [photos], "TEST.FLIP", flip]
    metrics = DefaultTrainer.test(config(*words))["boxes"]
    folder = tmp_path / "run/eval/boxes"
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
        texts.add((tmp_path / "run/eval/boxes/coco_results.json").read_text())
    assert len(texts) == 1


def test_a_class_that_training_lacks_is_refused_before_training(config, write_coco):
    image = {"id": 1, "file_name": "a.png", "width": 32, "height": 32}
    data = write_coco(
        [image], [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9]}], {1: "Disc"}
    )
    with pytest.raises(UserError, match=r"lacks: 'Disc'"):
        DefaultTrainer(config("DATASETS.TEST", [data]))


def test_a_part_of_the_training_files_can_be_held_out(config, photos):
    words = ["DATASETS.TRAIN", [photos], "DATASETS.TEST", [], "DATASETS.VAL_FRACTION", 0.25]
    logged = ["TENSORBOARD.ENABLED", True, "TENSORBOARD.IMAGES", True]
    trainer = DefaultTrainer(config(*words, "SOLVER.MAX_ITER", 1, *logged))
    assert len(trainer.train_dataset) == 9 and trainer.train()["held_out"]["num_samples"] == 3


def detections(*rows):
    table = torch.tensor(rows, dtype=torch.float32).view(-1, 6)
    return {"boxes": table[:, :4], "scores": table[:, 4], "labels": table[:, 5].long()}


def scored(cfg, dataset, classes, found, folder=None):
    samples = EvaluationSamples(align(dataset, classes, ""), AS_VIEWED, len(classes), [(8, 8)], "")
    evaluator = CocoEvaluator(cfg, classes, dataset, "data", folder)
    evaluator.reset()
    evaluator.process((None, [samples[index][1] for index in range(len(found))]), found)
    return evaluator.evaluate()


def test_perfect_and_absent_detections_and_too_many_objects(config, write_coco):
    image = {"id": "a", "file_name": "a.png", "width": 32, "height": 32}
    boxes = [{"image_id": "a", "category_id": 0, "bbox": [x, 1, 9, 9]} for x in (1, 15)]
    dataset = coco_json(**write_coco([image], boxes, {0: "cat"})["ARGS"])
    both = detections([1, 1, 10, 10, 0.9, 1], [15, 1, 24, 10, 0.8, 1], [1, 1, 5, 5, 1, 0])
    for found, limit, expected in (both, 100, 1), (detections(), 100, 0), (both, 1, 51 / 101):
        cfg = config("DETECTION.MAX_DETECTIONS", limit)
        metrics = scored(cfg, dataset, ["dog", "cat"], [found])
        assert metrics["AP"] == metrics["AP/cat"] == pytest.approx(expected)


class Listed(list):
    classes = ("cat", "dog")


def test_difficult_objects_follow_vocs_rule(config):
    target = {"boxes": [[0, 0, 10, 10], [40, 0, 90, 50]], "labels": [0, 0], "difficult": [0, 1]}
    dataset, right = Listed([(Image.new("L", (99, 99)), target)]), [0, 0, 10, 10, 0.5, 0]
    inside, on_it = [50, 5, 60, 15, 0.9, 0], [40, 0, 90, 48, 0.9, 0]
    for others, expected in ([], 1), ([inside], 0.5), ([on_it, on_it], 1):
        metrics = scored(config(), dataset, ["cat", "dog"], [detections(right, *others)])
        assert metrics["AP50"] == pytest.approx(expected)


def test_the_worst_misses_count_as_ap50_does(config, tmp_path, monkeypatch):
    boxes = [[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 90, 50]]
    dataset = Listed(
        [(Image.new("L", (99, 99)), {"boxes": boxes, "labels": [0, 1, 0], "iscrowd": [0, 0, 1]})]
    )
    repeated, right, wrong_class = [0, 0, 10, 9, 0.7, 0], [0, 0, 9, 9, 0.8, 0], [*boxes[1], 1, 0]
    found = detections(repeated, right, wrong_class, [*boxes[1], 0.4, 1], [50, 5, 55, 9, 1, 0])
    drawn = {}

    def note(pixels, objects, classes, colour, title=""):
        drawn[colour] = objects["boxes"].tolist()
        return pixels

    monkeypatch.setattr("toolkit_detection.evaluator.draw", note)
    scored(config(), dataset, ["cat", "dog"], [found], tmp_path)
    assert drawn == {"green": [right[:4]], "blue": [repeated[:4], boxes[1]], "red": [boxes[1]]}


def test_box_mask_and_keypoint_ap_are_pycocotools(config, write_coco, tmp_path):
    """Many classes with few objects each, crowds, unlabelled keypoints and tied scores."""
    rng, side = np.random.default_rng(0), 200
    images = [{"id": 9 - n, "file_name": "a.png", "width": side, "height": side} for n in range(9)]
    annotations, found = [], []
    for image in images:
        rows, masks, points = [], [], []
        for _ in range(rng.integers(6)):
            (x, y), (w, h), label = rng.uniform(0, 60, 2), rng.uniform(9, 140, 2), rng.integers(7)
            triangle, own = np.array([x, y, x + w, y, x, y + h]), rng.uniform(0, 140, (17, 3))
            own[:, 2] = rng.integers(3, size=17) * (rng.random() > 0.1)
            annotations.append(
                {
                    "image_id": image["id"],
                    "category_id": int(label),
                    "bbox": [x, y, w, h],
                    "area": w * h / 2,
                    "iscrowd": int(rng.random() < 0.15),
                    "segmentation": [triangle.tolist()],
                    "keypoints": own.ravel().tolist(),
                    "num_keypoints": int((own[:, 2] > 0).sum()),
                }
            )
            for _ in range(rng.integers(4)):
                corners = rng.normal([x, y, x + w, y + h], 2)
                rows.append([*corners, rng.integers(1, 9) / 8, label + (rng.random() < 0.2)])
                masks.append(encode([list(triangle + rng.normal(0, 3, 6))], (side, side)))
                points.append(own + rng.normal(0, 2, (17, 3)))
        keypoints = torch.tensor(np.array(points)).view(-1, 17, 3)
        found.append(detections(*rows) | {"masks": masks, "keypoints": keypoints})
    entry = write_coco(images, annotations, dict(enumerate("abcdefgh")))
    metrics = scored(config(), coco_json(**entry["ARGS"]), list("abcdefgh"), found, tmp_path)
    for prefix, kind in ("", "bbox"), ("mask/", "segm"), ("keypoints/", "keypoints"):
        names = ["AP", "AP50", "AP75", "APs", "APm", "APl", None, None, "AR"]
        if kind == "keypoints":
            names = ["AP", "AP50", "AP75", "APm", "APl", "AR"]
        for truth in entry["ARGS"]["annotations"], tmp_path / "coco_annotations.json":
            stats = official(truth, tmp_path / "coco_results.json", kind)
            for name, value in zip(names, stats, strict=False):
                assert not name or metrics.get(prefix + name, -1) == pytest.approx(value, abs=1e-12)
        assert 0.1 < metrics[f"{prefix}AP"] < 0.9


def test_scoring_visits_only_the_classes_that_an_image_has(config, monkeypatch):
    visits, evaluate = [], COCOeval.evaluateImg
    monkeypatch.setattr(COCOeval, "evaluateImg", lambda *a: visits.append(1) or evaluate(*a))
    image = Image.new("L", (9, 9))
    dataset = Listed((image, {"boxes": [[1, 1, 5, 5]], "labels": [n]}) for n in range(30))
    dataset.classes = [str(n) for n in range(30)]
    found = [detections([1, 1, 5, 5, 1, n]) for n in range(30)]
    assert scored(config(), dataset, dataset.classes, found)["AP"] == pytest.approx(1)
    assert len(visits) == 30 * 4  # COCO has four ranges of size.


def test_two_views_vote():
    first = detections([0, 0, 10, 10, 0.6, 0], [50, 0, 60, 10, 0.7, 0])
    second = detections([2, 0, 10, 10, 0.2, 0], [0, 0, 10, 10, 0.1, 1])
    expected = detections([0.5, 0, 10, 10, 0.4, 0], [50, 0, 60, 10, 0.35, 0])
    torch.testing.assert_close(merge([first, second], (99, 99), 0.5, 2), expected)
    assert len(merge([detections(), detections()], (99, 99), 0.5, 2)["boxes"]) == 0


def test_pasting_undoes_the_way_that_torchvision_cuts_out_a_mask():
    from torchvision.models.detection.roi_heads import project_masks_on_boxes

    target = DATASET_REGISTRY.get("outlined")(size=48)[0][1]
    masks, boxes = target["masks"], target["boxes"] + torch.tensor([-1.3, -0.6, 0.7, 0.4])
    grids = project_masks_on_boxes(masks, boxes, torch.arange(len(boxes)), 28)
    for mask, box, grid in zip(masks, boxes, grids, strict=True):
        assert torch.equal(decode(paste([(grid, box + 0.5)], mask.shape)).bool(), mask)


@MODEL_REGISTRY.register()
class BrightSpot(torch.nn.Module):
    """Detects the bright pixels, with a keypoint at each side of them, and notes the sizes."""

    def __init__(self):
        super().__init__()
        self.unused, self.sizes = torch.nn.Linear(1, 1), []

    def forward(self, images):
        mask = images[0][0] > 0.5
        self.sizes.append(tuple(mask.shape))
        (top, left), (bottom, right) = mask.nonzero().amin(0), mask.nonzero().amax(0) + 1
        found = detections([left, top, right, bottom, 0.9, 0])
        points = torch.tensor([[[left, top, 1.0], [right, top, 1]]])
        return [found | {"masks": mask[None, None].float(), "keypoints": points}]


def test_every_size_and_mirror_image_votes_on_masks_and_keypoints(config):
    cfg = config("MODEL.NAME", "BrightSpot", "TEST.FLIP", True, "DETECTION.TEST_SIZES", [20, 80])
    info = {"classes": ["a"], "shorter_side": 40, "keypoint_names": ["left", "right"]}
    task, image = DetectionTask(cfg, info).eval(), torch.zeros(1, 40, 60, dtype=torch.uint8)
    image[0, 8:20, 10:30] = image[0, 20:28, 10:16] = 255
    found = task.detect(image)
    assert task.model.sizes == [(20, 30), (20, 30), (80, 120), (80, 120)]
    assert found["boxes"][0].tolist() == pytest.approx([10, 8, 30, 28])
    assert found["keypoints"].flatten().tolist() == pytest.approx([10, 8, 1, 30, 8, 1])
    assert (decode(found["masks"][0]) * 255 != image[0]).sum() <= 6  # the shape's corners


def test_predict_writes_what_evaluation_scores(checkpoint, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    for index in range(3):
        Shapes(24, seed=1)[index][0].save(tmp_path / f"in/{index:04}.png")
    (tmp_path / "in/0099.png").write_text("no image")
    command = ["predict", str(checkpoint), str(tmp_path / "in"), "--device", "cpu"]
    assert main([*command, "--output", str(tmp_path / "out.json"), "--draw"]) == 2
    assert "0099.png" in capsys.readouterr().err
    written = json.loads((tmp_path / "out.json").read_text())
    evaluated = json.loads((checkpoint.parent / "shapes/coco_results.json").read_text())
    assert written and [{key: entry[key] for key in evaluated[0]} for entry in written] == [
        entry for entry in evaluated if entry["image_id"] < 3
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
