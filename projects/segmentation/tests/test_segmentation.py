import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from toolkit.config import load_config
from toolkit.data import ResidentImages
from toolkit.engine import DefaultTrainer, load_task
from toolkit.testing import check_config
from toolkit.utils import UserError
from toolkit_segmentation import MaskFolders, MeanIoU, UNet, garment_scenes
from toolkit_segmentation.evaluators import overlay

CLASSES = ["ground", "square"]


@pytest.fixture
def root(tmp_path):
    """Sixteen bright squares. Each mask's top row is unlabelled."""
    rng = np.random.default_rng(0)
    for name in "images", "masks":
        (tmp_path / "data" / name).mkdir(parents=True)
    for index in range(16):
        mask, (top, left) = np.zeros((16, 20), np.uint8), rng.integers(1, 9, 2)
        mask[top : top + 7, left : left + 7] = 1
        Image.fromarray(mask * 200).convert("RGB").save(tmp_path / f"data/images/{index}.JPG")
        mask[0] = 255
        Image.fromarray(mask).save(tmp_path / f"data/masks/{index}.png")
    return tmp_path / "data"


def config(root, *overrides):
    data = [{"NAME": "mask_folders", "ARGS": {"root": str(root), "classes": CLASSES}}]
    settings = ["OUTPUT_DIR", root.parent / "run", "DATALOADER.NUM_WORKERS", 0]
    settings += ["DATASETS.TRAIN", data, "DATASETS.TEST", data, "TEST.EVAL_PERIOD", 0]
    return load_config("segmentation/smoke", [*settings, *overrides])


def test_mean_iou_agrees_with_scikit_learn():
    torch.manual_seed(0)
    masks, logits = torch.randint(3, (6, 9, 9)), torch.randn(6, 4, 9, 9)
    logits[:, 3] = -9  # a class that is neither present nor predicted
    masks[torch.rand(6, 9, 9) < 0.3] = 255
    evaluator = MeanIoU(list("abcd"))
    evaluator.reset()
    for rows in slice(0, 1), slice(1, 6):
        evaluator.process((None, masks[rows]), logits[rows])
    truth, said = masks[masks != 255], logits.argmax(1)[masks != 255]
    ious = jaccard_score(truth, said, average=None)
    expected = {"mean_iou": ious.mean(), "pixel_accuracy": (truth == said).double().mean().item()}
    expected |= {f"iou/{name}": iou for name, iou in zip("abc", ious, strict=True)}
    assert evaluator.evaluate() == pytest.approx(expected)


@pytest.mark.parametrize("size", [(16, 16), (13, 22), (1, 3)])
def test_unet_keeps_any_size(size):
    assert UNet(5, 3, (4, 6, 8))(torch.zeros(2, 3, *size)).shape == (2, 5, *size)


def test_overlay_tints_all_but_the_background():
    tinted = overlay(torch.zeros(3, 1, 4, dtype=torch.uint8), torch.tensor([[0, 1, 2, 255]]))
    colours = [tuple(pixel) for pixel in tinted[:, 0].T.tolist()]
    assert colours[0] == (0, 0, 0) and len(set(colours)) == 4


def test_scene_masks_follow_the_visible_garment():
    levels = torch.tensor([100, 200], dtype=torch.uint8)
    garments = levels.view(2, 1, 1, 1).repeat(1, 1, 6, 6)
    garments[..., 0], garments[..., 1] = 0, 20
    scenes = garment_scenes(ResidentImages(garments, torch.arange(2), ["a", "b"]), 30, 10)
    images, masks = scenes.images[:, 0], scenes.targets
    assert scenes.classes == ["background", "a", "b"]
    assert (masks == 1).equal(images == 100) and (masks == 2).equal(images == 200)
    assert images[masks == 255].unique().tolist() == [20]


def test_learns_from_folders_and_draws_overlays(root):
    results = DefaultTrainer(config(root, "SOLVER.MAX_ITER", 30)).train()["data"]
    assert results["mean_iou"] > 0.95 and results["num_samples"] == 16
    run = root.parent / "run"
    assert Image.open(run / "data/overlays.png").size == (8 * 22 + 2, 3 * 18 + 2)
    logs = [EventAccumulator(str(folder)).Reload() for folder in (run, run / "running")]
    assert any("data/overlays" in log.Tags()["images"] for log in logs)
    task = load_task(run / "model_final.pth")
    said = task.model(task.spec.preprocess(root / "images/0.JPG")[None]).argmax(1)[0].numpy()
    assert (said == np.array(Image.open(root / "masks/0.png")))[1:].mean() > 0.95


def test_augmentation_moves_masks_with_images(root):
    trainer = DefaultTrainer(config(root, "SOLVER.MAX_ITER", 1))
    trainer.train()
    images, masks = trainer.loop.batch
    bright = trainer.task.spec.to_uint8(images)[:, 0] > 100
    assert bright.equal(masks == 1)
    assert (masks[:, 1:] == 255).any()  # the crop's padding is not taken for ground


@pytest.mark.parametrize("mode", ["P", "RGB", "RGBA", "LA", "I;16"])
def test_masks_are_read_however_they_were_saved(root, mode):
    path = root / "masks/0.png"
    plain = Image.open(path).copy()
    saved = plain.convert(mode)
    if mode == "P":
        saved.putpalette([0, 0, 0, 128, 0, 0] + [224] * 762)
    saved.save(path)
    assert (MaskFolders(root, CLASSES)[0][1] == np.array(plain)).all()


def test_black_and_white_masks_are_not_taken_for_unlabelled(root):
    expected = MaskFolders(root, CLASSES)[0][1] == 1
    for path in (root / "masks").iterdir():
        Image.open(path).point(lambda value: 255 * (value == 1)).save(path)
    with pytest.raises(UserError, match=r"values: \[0, 255\]"):
        MaskFolders(root, CLASSES)
    assert (MaskFolders(root, CLASSES, values=[0, 255])[0][1] == expected).all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "7.JPG has no mask"),
        (lambda path: path.write_text("text"), "7.png"),
        (lambda path: Image.new("L", (5, 5)).save(path), r"7.png is of size \(5, 5\)"),
        (lambda path: Image.new("L", (20, 16), 9).save(path), "7.png holds the value 9"),
        (lambda path: Image.new("RGB", (20, 16), "red").save(path), "7.png is in colour"),
        (lambda path: Image.open(path).save(path.with_suffix(".bmp")), "have one name"),
    ],
)
def test_a_bad_mask_is_named_before_training(root, spoil, message):
    spoil(root / "masks/7.png")
    with pytest.raises(UserError, match=message):
        MaskFolders(root, CLASSES)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["INPUT.AUGMENTATIONS", ["mixup"]], "cannot move a mask"),
        (["LOSS.ARGS.ignore_index", 0], "ignore_index"),
        (["DATASETS.TRAIN", ["fashion_mnist_sample_test"]], r"\(image, mask\)"),
        (["DATASETS.TEST.0.ARGS.classes", ["ground", "circle"]], "training data lacks"),
    ],
)
def test_refusals(root, overrides, message):
    with pytest.raises(UserError, match=message):
        DefaultTrainer(config(root, *overrides))


@pytest.mark.slow
def test_toolkit_check():
    check_config("segmentation/smoke")


def test_evaluation_follows_the_input_keys(root):
    DefaultTrainer(config(root, "SOLVER.MAX_ITER", 2, "SOLVER.IMS_PER_BATCH", 4)).train()
    changed = ["INPUT.SIZE", 64, "INPUT.MEAN", 0.9]
    task = load_task(root.parent / "run/model_final.pth", overrides=changed)
    assert task.spec.image_size == (64, 64) and set(task.spec.mean) == {0.9}
    plain, larger, shifted = (
        DefaultTrainer.test(config(root, *keys))["data"]["loss"]
        for keys in ([], changed[:2], changed[2:])
    )
    assert len({plain, larger, shifted}) == 3


def test_val_fraction_holds_images_out(root):
    trainer = DefaultTrainer(
        config(root, "DATASETS.VAL_FRACTION", 0.25, "SOLVER.IMS_PER_BATCH", 4, "SOLVER.MAX_ITER", 2)
    )
    assert len(trainer.train_dataset) == 12 and trainer.train()["held_out"]["num_samples"] == 4


def test_an_export_of_roboflow_is_read_as_it_comes(root):
    export = root.parent / "export/valid"
    export.mkdir(parents=True)
    (export / "_classes.csv").write_text("\ufeffPixel Value, Class\r\n0, ground\r\n1, square")
    for index in range(16):
        name = f"scene{index // 4}_jpg.rf.{index:02}"
        (root / f"images/{index}.JPG").rename(export / f"{name}.jpg")
        expected = np.array(Image.open(root / f"masks/{index}.png"))
        (root / f"masks/{index}.png").rename(export / f"{name}_mask.png")
    dataset = MaskFolders(export.with_name("val"))
    assert (len(dataset), dataset.classes) == (16, CLASSES)
    assert (dataset[15][1] == expected).all() and dataset[15][0].size == (20, 16)
    data = ["DATASETS.TRAIN", export, "DATASETS.TEST", [], "DATASETS.VAL_FRACTION", 0.25]
    cfg = config(root, *data, "SOLVER.IMS_PER_BATCH", 4, "SOLVER.MAX_ITER", 1)
    trainer = DefaultTrainer(cfg)
    assert len({path.partition(".rf.")[0] for path in trainer.train_dataset.paths}) == 3
    assert trainer.train()["held_out"]["num_samples"] == 4
    (export / "_classes.csv").unlink()
    with pytest.raises(ValueError, match="give it `classes`"):
        MaskFolders(export)


def test_masks_with_another_order_of_classes_score_the_same(root):
    expected = DefaultTrainer(config(root, "SOLVER.MAX_ITER", 5)).train()["data"]
    other = ["DATASETS.TEST.0.ARGS.classes", CLASSES[::-1], "DATASETS.TEST.0.ARGS.values", [1, 0]]
    assert DefaultTrainer.test(config(root, *other))["data"] == expected
