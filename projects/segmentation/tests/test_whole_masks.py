"""Scoring and predicting every pixel of a mask, at its own size."""

import math

import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score
from torch import nn

from toolkit.cli import main
from toolkit.config import load_config
from toolkit.engine import DefaultTrainer, load_task
from toolkit.modeling import MODEL_REGISTRY
from toolkit.utils import UserError
from toolkit_segmentation import MaskFolders, windows
from toolkit_segmentation.windows import Windows

CLASSES = ["dark", "bright"]


@MODEL_REGISTRY.register(name="test_brightness")
class Brightness(nn.Module):
    """Calls a pixel bright if it is above the mean. It takes only the size it was built for."""

    def __init__(self, image_size):
        super().__init__()
        self.size, self.gain = image_size, nn.Parameter(torch.ones(()))

    def forward(self, images):
        assert images.shape[2:] == self.size
        return self.gain * torch.stack([-images[:, 0], images[:, 0]], 1)


def write(root, images, masks, suffix=".png"):
    for folder in "images", "masks":
        (root / folder).mkdir(parents=True)
    for number, (image, mask) in enumerate(zip(images, masks, strict=True)):
        path = root / f"images/{number}{suffix}"
        if suffix == ".npy":
            np.save(path, image)
        elif suffix == ".tif":
            tifffile.imwrite(path, image, photometric="minisblack", planarconfig="contig")
        else:
            Image.fromarray(image).save(path)
        Image.fromarray(mask).save(root / f"masks/{number}.png")
    return root


def blocks(rng, height, width):
    return rng.integers(0, 2, (height // 4, width // 4), np.uint8).repeat(4, 0).repeat(4, 1)


def config(root, *overrides, **arguments):
    data = [{"NAME": "mask_folders", "ARGS": {"root": str(root), "classes": CLASSES, **arguments}}]
    settings = ["OUTPUT_DIR", root.parent / "run", "DATALOADER.NUM_WORKERS", 0, "SEED", 0]
    settings += ["DATASETS.TRAIN", data, "DATASETS.TEST", data, "TEST.EVAL_PERIOD", 0]
    settings += ["SOLVER.IMS_PER_BATCH", 4, "SOLVER.MAX_ITER", 1, "TENSORBOARD.ENABLED", False]
    return load_config("segmentation/base", [*settings, *overrides])


def predict(root, *words, status=0):
    checkpoint = root.parent / "run/model_final.pth"
    assert main(["predict", str(checkpoint), *map(str, words)]) == status


def labelled_pixels(root, predicted):
    truth, said = (
        np.concatenate(
            [np.array(Image.open(path)).ravel() for path in sorted(folder.glob("*.png"))]
        )
        for folder in (root / "masks", predicted)
    )
    return truth[truth != 255], said[truth != 255]


@pytest.fixture
def wide(tmp_path):
    """Masks of 32×64 that follow the brightness in their centre, and contradict it at the sides."""
    rng = np.random.default_rng(0)
    bright = np.stack([blocks(rng, 32, 64) for _ in range(5)])
    masks = 1 - bright
    masks[..., 16:48], masks[:, 0] = bright[..., 16:48], 255
    return write(tmp_path / "data", bright * 200, masks), masks[:, 1:], bright[:, 1:]


BRIGHTNESS = ["MODEL.NAME", "test_brightness", "INPUT.SIZE", 32]


@pytest.mark.parametrize("most_logits", [windows.MAX_LOGITS, 700])
def test_errors_at_the_sides_count(wide, most_logits, monkeypatch):
    monkeypatch.setattr(windows, "MAX_LOGITS", most_logits)
    monkeypatch.setattr("toolkit_segmentation.whole_masks.MAX_LOGITS", most_logits)
    root, truth, said = wide
    trainer = DefaultTrainer(config(root, *BRIGHTNESS))
    results, task = trainer.train()["data"], trainer.task
    assert results["mean_iou"] == pytest.approx(
        jaccard_score(truth.ravel(), said.ravel(), average="macro")
    )
    assert results["pixel_accuracy"] == 0.5 and results["num_samples"] == 5
    level = (torch.tensor(said) * 200 / 255 - task.spec.mean[0]) / task.spec.std[0]
    logits = task.model.gain.detach() * torch.stack([-level, level], 1)
    assert results["loss"] == pytest.approx(F.cross_entropy(logits, torch.tensor(truth).long()))


def test_only_the_centre_is_scored_on_request(wide):
    centre = [*BRIGHTNESS, "TASK.ARGS.score", "centre"]
    assert DefaultTrainer(config(wide[0], *centre)).train()["data"]["mean_iou"] == 1
    whole = DefaultTrainer.test(config(wide[0], *BRIGHTNESS, "TASK.ARGS.score", "whole"))
    assert whole["data"]["pixel_accuracy"] == 0.5


@pytest.mark.parametrize("size", [(23, 31), (70, 45), (9, 100), (5, 6)])
@pytest.mark.parametrize(("side", "overlap"), [(8, 0.25), (8, 0), (7, 0.9), (40, 0.5)])
def test_windows_and_strips_equal_one_pass_for_a_pixelwise_model(size, side, overlap, monkeypatch):
    monkeypatch.setattr(windows, "MAX_LOGITS", 500)
    torch.manual_seed(0)
    images, model, largest = torch.randn(2, 3, 23, 31), nn.Conv2d(3, 4, 1), []

    def run(batch):
        largest.append(math.prod(batch[:, 0].shape))
        return model(batch)

    sliding = Windows(run, 4, images.device, (side, side), True, overlap, pixels=400)
    found = torch.cat(list(sliding.sweep(images, size)), 2)
    torch.testing.assert_close(found, F.interpolate(model(images), size, mode="bilinear"))
    assert max(largest) <= max(400, 2 * side * side)


@pytest.mark.parametrize(
    "overrides",
    [[], ["TASK.ARGS.window", 12], ["TASK.ARGS.scale", 1, "DATALOADER.NUM_WORKERS", 1]],
    ids=["scaled", "small windows", "own scale"],
)
def test_scores_equal_scikit_learn_on_the_predicted_files(tmp_path, overrides):
    rng = np.random.default_rng(0)
    masks = [blocks(rng, *size) for size in [(24, 40), (24, 40), (48, 20), (12, 12), (32, 32)]]
    images = [(mask * 100 + rng.integers(0, 120, mask.shape)).astype(np.uint8) for mask in masks]
    masks[0][:3] = 255
    root = write(tmp_path / "data", images, masks)
    settings = ["INPUT.SIZE", 16, "SOLVER.MAX_ITER", 20, "MODEL.ARGS.widths", [4, 8]]
    cfg = config(root, *settings, "SOLVER.BASE_LR", 0.05, *overrides)
    results = DefaultTrainer(cfg).train()["data"]
    predict(root, root / "images", "--output", tmp_path / "said", "--overlays")
    for number, mask in enumerate(masks):
        for folder in "said", "said/overlays":
            assert Image.open(tmp_path / folder / f"{number}.png").size == mask.shape[::-1]
    truth, said = labelled_pixels(root, tmp_path / "said")
    assert results["mean_iou"] == pytest.approx(jaccard_score(truth, said, average="macro"))
    assert 0.7 < results["pixel_accuracy"] == pytest.approx(accuracy_score(truth, said))
    task = load_task(tmp_path / "run/model_final.pth")
    assert (
        task.segment(root / "images/2.png").numpy() == Image.open(tmp_path / "said/2.png")
    ).all()


def test_training_windows_keep_the_images_own_scale_and_reach_the_edges(wide):
    cfg = config(wide[0], "INPUT.SIZE", 16, "TASK.ARGS.scale", 1, "INPUT.AUGMENTATIONS", [])
    trainer = DefaultTrainer(cfg)
    steps = trainer.build_train_loader(trainer.train_dataset, trainer.plan).steps(0)
    cut = [mask for _ in range(15) for mask in next(steps)[0].batch[1]]
    masks = torch.tensor(np.stack([mask for _, mask in trainer.train_dataset]))
    every = masks.unfold(1, 16, 1).unfold(2, 16, 1)
    places = torch.cat([(every == mask).all(-1).all(-1).nonzero()[:1] for mask in cut])
    assert len(places) == 60
    assert places.amin(0).tolist() == [0, 0, 0] and places.amax(0).tolist() == [4, 16, 48]


@pytest.mark.parametrize(("suffix", "bands"), [(".png", 1), (".tif", 5), (".npy", 4)])
def test_deep_and_multi_band_images_with_folds(tmp_path, suffix, bands):
    """Only the last band tells the classes apart, by less than one level of 8 bits."""
    rng = np.random.default_rng(0)
    masks = [blocks(rng, 16, 24) for _ in range(12)]
    images = rng.integers(140, 220, (12, 16, 24, bands), np.uint16)
    images[..., -1] += np.stack(masks) * np.uint16(140)
    root = write(tmp_path / "data", images.squeeze(), masks, suffix)
    settings = ["SOLVER.MAX_ITER", 40, "MODEL.ARGS.widths", [8], "SOLVER.BASE_LR", 0.05]
    settings += ["DATASETS.FOLDS", 3, "DATASETS.FOLD", 1, "TASK.ARGS.scale", int(bands == 5)]
    results = DefaultTrainer(config(root, *settings)).train()["held_out"]
    assert results["num_samples"] == 4 and results["mean_iou"] > 0.95
    predict(root, root / "images", "--output", tmp_path / "said", "--draw")
    assert accuracy_score(*labelled_pixels(root, tmp_path / "said")) > 0.97


def test_a_group_of_images_stays_in_one_fold(wide):
    root = wide[0]
    for number, name in enumerate(["a_1", "a_2", "a_3", "b_1", "b_2"]):
        for folder in root / "images", root / "masks":
            (folder / f"{number}.png").rename(folder / f"{name}.png")
    kept = [
        DefaultTrainer(cfg).train_dataset.groups
        for fold in range(2)
        for settings in [["DATASETS.FOLDS", 2, "DATASETS.FOLD", fold, "SOLVER.IMS_PER_BATCH", 2]]
        for cfg in [config(root, *BRIGHTNESS, *settings, group="(.*)_")]
    ]
    assert sorted(kept) == [["a"] * 3, ["b"] * 2]
    with pytest.raises(UserError, match="does not match"):
        MaskFolders(root, CLASSES, group="^a")


def test_predicted_masks_have_the_users_values_and_replace_nothing(wide, tmp_path, capsys):
    root, _, bright = wide
    for path in (root / "masks").iterdir():
        Image.open(path).point(lambda value: 255 * (value == 1)).save(path)
    DefaultTrainer(config(root, *BRIGHTNESS, values=[0, 255])).train()
    new, said = tmp_path / "new", tmp_path / "said"
    (new / "day 2").mkdir(parents=True)
    for name in "scan.v1.BMP", "day 2/scan.v1.png":
        Image.open(root / "images/0.png").save(new / name)
    (new / "broken.png").write_text("text")
    for _ in range(2):
        predict(root, new, "--output", said, status=2)
        output = capsys.readouterr()
        assert "broken.png" in output.err and "0 dark, 255 bright" in output.out
    for name in "scan.v1.png", "day 2/scan.v1.png":
        assert (np.array(Image.open(said / name))[1:] == bright[0] * 255).all()

    before = {path: path.read_bytes() for path in root.rglob("*.png")}
    for words, message in [
        ([new / "scan.v1.BMP", new / "day 2", "-o", tmp_path / "no"], "would both be written"),
        ([root / "images", "-o", root / "images"], "would replace"),
        ([root / "images", "-o", root / "masks"], "would replace"),
        ([root / "images"], "Give a folder"),
        ([root / "images", "-o", tmp_path / "no.png"], "Give a folder"),
        ([root / "images", "-o", tmp_path / "no", "--top", 2], "--top"),
    ]:
        predict(root, *words, status=2)
        assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("no*"))
    assert before == {path: path.read_bytes() for path in root.rglob("*.png")}


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path, mask: tifffile.imwrite(path, mask / np.float32(2)), "holds the value 127.5"),
        (lambda path, mask: tifffile.imwrite(path, np.stack([mask] * 2)), "not one layer"),
    ],
)
def test_a_mask_is_not_rounded_or_cut_to_its_first_page(wide, save, message):
    path = wide[0] / "masks/0.png"
    save(path.with_suffix(".tif"), np.array(Image.open(path)))
    path.unlink()
    with pytest.raises(UserError, match=message):
        MaskFolders(wide[0], CLASSES)
