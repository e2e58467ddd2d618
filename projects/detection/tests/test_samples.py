import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors

from toolkit.cli import main
from toolkit.data import ImageSpec
from toolkit.engine import DefaultTrainer
from toolkit.utils import UserError
from toolkit_detection import DetectionTask
from toolkit_detection.augmentation import Augmentations
from toolkit_detection.drawing import class_colour
from toolkit_detection.keypoints import order_from_names
from toolkit_detection.samples import EvaluationSamples, TrainingSamples, scaled

AS_VIEWED = ImageSpec((1, 1), 3, (0,), (1,))


class Listed(list):
    classes = ("a", "b")


def one_block(**target):
    image = Image.new("L", (80, 60))
    image.paste(255, (10, 20, 40, 36))
    return Listed([(image, {"boxes": [[10, 20, 40, 36]], "labels": [1], **target})])


def samples(cfg, dataset, flip_order=(1, 0, 2)):
    return TrainingSamples(
        dataset, AS_VIEWED, 2, [(90, 150)], "data", Augmentations(cfg, flip_order)
    )


def with_everything():
    """A white block with a mask, and with keypoints on a red, a green and a blue dot inside it."""
    points = torch.tensor([[14.0, 24, 2], [36, 24, 1], [25, 32, 2]])
    ((image, target),) = one_block(keypoints=points[None])
    target["masks"], image = np.array(image)[None] > 0, image.convert("RGB")
    for (x, y, _), colour in zip(points.int().tolist(), np.eye(3, dtype=int), strict=True):
        image.paste(tuple((colour * 155 + 100).tolist()), (x - 2, y - 2, x + 2, y + 2))
    return Listed([(image, target)])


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
        (
            "RandomApply",
            {"transforms": [{"NAME": "RandomHorizontalFlip", "ARGS": {"p": 1}}], "p": 1},
        ),
        ("Grayscale", {}),
        ("SanitizeBoundingBoxes", {}),
    ],
)
def test_all_targets_move_with_the_pixels(config, name, arguments):
    cfg = config("INPUT.AUGMENTATIONS", [{"NAME": name, "ARGS": arguments}])
    torch.manual_seed(0)
    for _ in range(5):
        pixels, target = samples(cfg, with_everything())[0]
        is_lit = pixels.amax(0) > 110
        rows, columns = is_lit.nonzero().T.tolist()
        block = [min(columns), min(rows), max(columns) + 1, max(rows) + 1]
        assert target["boxes"][0].tolist() == pytest.approx(block, abs=1.1)
        assert target["labels"].tolist() == [1]
        assert (target["masks"][0] != is_lit).sum() < 0.05 * is_lit.sum()
        is_mirrored = "Flip" in name + str(arguments)
        for colour, (x, y, visibility) in zip(
            [1, 0, 2] if is_mirrored else [0, 1, 2], target["keypoints"][0].tolist(), strict=True
        ):
            dot = (pixels[colour].int() - pixels[colour - 1] > 77).nonzero() + 0.5
            if name != "Grayscale" and visibility and name != "RandomCrop":
                assert [y, x] == pytest.approx(dot.mean(0).tolist(), abs=0.6)
                assert visibility == [2, 1, 2][colour]


def test_two_flips_swap_no_keypoints_and_a_crop_hides_some(config):
    flips = [{"NAME": f"Random{way}Flip", "ARGS": {"p": 1}} for way in ("Horizontal", "Vertical")]
    crop = {"NAME": "CenterCrop", "ARGS": {"size": [90, 60]}}
    _, target = samples(config("INPUT.AUGMENTATIONS", [*flips, crop]), with_everything())[0]
    assert target["keypoints"].tolist() == [[[69, 54, 0], [36, 54, 1], [52.5, 42, 2]]]


def test_keypoints_are_not_mirrored_until_their_pairs_are_known(config):
    with pytest.raises(UserError, match=r"DETECTION\.KEYPOINT_FLIP"):
        samples(config(), with_everything(), flip_order=())[0]
    assert order_from_names(["nose", "left_eye", "earR", "right_eye", "earL"]) == [0, 3, 4, 1, 2]
    assert order_from_names(["head", "tail"]) == order_from_names(["left_a", "right_b"]) == []


def test_further_targets_follow_their_objects(config):
    depth = torch.arange(60 * 80.0).view(1, 60, 80)
    dataset = one_block(
        boxes=[[0, 0, 9, 9], [10, 20, 40, 36], [50, 20, 52, 36], [50, 40, 70, 50]],
        labels=[0, 1, 0, 0],
        iscrowd=[1, 0, 0, 0],
        area=[81, 240, 32, 200],
        weights=np.array([0.1, 0.2, 0.3, 0.4]),
        tags=list("abcd"),
        camera="north",
        depth=tv_tensors.Image(depth),
    )
    steps = [{"NAME": "SanitizeBoundingBoxes", "ARGS": {"min_size": 5}}]
    steps += [{"NAME": "RandomHorizontalFlip", "ARGS": {"p": 1}}]
    _, target = samples(config("INPUT.AUGMENTATIONS", steps), dataset)[0]
    assert target["labels"].tolist() == [1, 0] and target["weights"].tolist() == [0.2, 0.4]
    assert target["tags"] == ["b", "d"] and target["camera"] == "north"
    assert target["area"].tolist() == [240 * 1.5**2, 200 * 1.5**2]
    assert target["depth"].shape == (1, 90, 120) and target["depth"][0, 0, 0] == 79


@pytest.mark.parametrize("steps", [[], [{"NAME": "RandomShortestSize", "ARGS": {"min_size": 90}}]])
def test_the_masks_of_a_large_photo_are_never_all_decoded(config, steps):
    outline = [[100, 200, 400, 200, 400, 400, 100, 400]]
    target = {"boxes": [[100, 200, 400, 400]] * 20, "labels": [0] * 20, "masks": [outline] * 20}
    dataset = samples(config("INPUT.AUGMENTATIONS", steps), [(Image.new("L", (1200, 900)), target)])
    with torch.profiler.profile(profile_memory=True) as profile:
        masks = dataset[0][1]["masks"]
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 5 * 1200 * 900
    assert masks.shape == (20, 90, 120) and masks[:, 20:40, 10:40].sum() == masks.sum() == 20 * 600


def test_training_leaves_out_crowds_and_empty_boxes_and_cuts_the_rest(config):
    boxes = [[0, 0, 9, 9], [5, 5, 5, 9], [90, 0, 99, 9], [60, -8, 99, 20]]
    dataset = one_block(boxes=boxes, labels=[1, 1, 1, 0], iscrowd=[1, 0, 0, 0])
    _, target = samples(config("INPUT.AUGMENTATIONS", []), dataset)[0]
    assert target["boxes"].tolist() == [[90, 0, 120, 30]] and target["labels"].tolist() == [0]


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
    data = with_everything()
    both = samples(cfg, data), EvaluationSamples(data, AS_VIEWED, 2, [task.limits], "")
    trained, scored = (task.draw_batch(each.collate([each[0]]))[0] for each in both)
    inside = slice(None), slice(42, 45), slice(48, 52)
    assert torch.equal(trained[inside], scored[inside]) and scored[inside].min() < 255  # the mask
    for picture in trained, scored:
        assert picture[:, 48, 37].tolist() == [255, 255, 0]  # a keypoint
        assert tuple(picture[:, 53, 30].tolist()) == class_colour(1)  # the box


def test_a_list_of_training_sizes_is_refused(config):
    with pytest.raises(UserError, match=r"RandomShortestSize.*\[64, 72, 80\]"):
        DetectionTask(config("INPUT.SIZE", [64, 72, 80]), {"classes": ["a"], "num_classes": 1})


@pytest.mark.parametrize("bands", [1, 5])
def test_deep_images_reach_the_model_with_all_their_levels(config, write_coco, tmp_path, bands):
    (tmp_path / "data").mkdir()
    levels = np.arange(32 * 32 * bands, dtype=np.uint16).reshape(32, 32, bands) % 401 + 100
    np.save(tmp_path / "data/a.npy", levels)
    images = [{"id": 1, "file_name": "a.npy", "width": 32, "height": 32}]
    data = [write_coco(images, [{"image_id": 1, "category_id": 1, "bbox": [2, 2, 9, 9]}], {1: "a"})]
    words = ["DATASETS.TRAIN", data, "DATASETS.TEST", data, "SOLVER.IMS_PER_BATCH", 1]
    trainer = DefaultTrainer(config(*words, "SOLVER.MAX_ITER", 1))
    seen = []
    trainer.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    trainer.train()
    assert seen and all(len(image) == max(bands, 3) for image in seen)
    assert all(len(image[0].unique()) == len(np.unique(levels[..., 0])) for image in seen)
