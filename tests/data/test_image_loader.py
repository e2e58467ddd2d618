import itertools
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset

from toolkit.config import get_cfg
from toolkit.data import (
    BatchPlan,
    BatchTransform,
    ImageFiles,
    ImageSpec,
    ResidentImages,
    build_augmentations,
    build_image_loader,
    describe_images,
    image_eval_batches,
)
from toolkit.data.images.batching import BatchMaker
from toolkit.data.images.loader import ImageLoader
from toolkit.data.images.transforms.pipeline import Pipeline
from toolkit.utils import UserError, device

PLAIN = ImageSpec((12, 16), 3, 0, 1 / 255)  # normalises to the pixels' own values
PIXELS = torch.randint(256, (20, 3, 12, 16), generator=torch.Generator().manual_seed(0)).byte()
LABELS = torch.arange(20)
CLASSES = list("abcdefghijklmnopqrst")
PER_SAMPLE = "[random_resized_crop, random_crop, horizontal_flip, cutout, random_erasing]"


class Items(Dataset):
    """Any dataset: it has not opted in to a fast path."""

    def __init__(self, images=PIXELS, targets=LABELS):
        self.images, self.targets = images, targets

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], self.targets[index]


class Noisy(ResidentImages):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image / 255 + random.random() + np.random.rand() + torch.rand(()), label


def resident():
    return ResidentImages(PIXELS, LABELS, CLASSES)


def files(folder, suffix="png"):
    paths = [folder / f"{index}.{suffix}" for index in range(len(PIXELS))]
    for path, image in zip(paths, PIXELS, strict=True):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(path)
    return ImageFiles(paths, LABELS, CLASSES)


def config(augmentations, *overrides):
    cfg = get_cfg()
    cfg.merge_from_list(["INPUT.AUGMENTATIONS", augmentations, *overrides])
    return cfg


def take(dataset, transforms="[]", count=5, start=0, spec=PLAIN, classes=20, size=7, **plan):
    """The images and targets of `count` steps, each with its chunks joined."""
    if isinstance(transforms, str):
        transforms = build_augmentations(config(transforms), spec)
    loader = ImageLoader(
        dataset, BatchPlan(size, **plan), BatchMaker([Pipeline(transforms, spec, classes)])
    )
    steps = itertools.islice(loader.steps(start), count)
    joined = [[torch.cat([c.batch[i] for c in chunks]).cpu() for i in (0, 1)] for chunks in steps]
    return [torch.stack(part) for part in zip(*joined, strict=True)]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_an_epoch_holds_each_image_once_normalised_with_its_label():
    spec = ImageSpec((12, 16), 3, (0.1, 0.2, 0.3), (0.5, 0.25, 1))
    images, labels = take(resident(), count=4, spec=spec, size=5)
    mean, std = (torch.tensor(values)[:, None, None] for values in (spec.mean, spec.std))
    assert sorted(labels.flatten().tolist()) == list(range(20))
    torch.testing.assert_close(images, (PIXELS[labels] / 255 - mean) / std)


def test_resident_streamed_cached_and_float_data_give_the_same_batches(tmp_path):
    augmentations = "[random_crop, horizontal_flip, cutout, cutmix]"
    expected = take(resident(), augmentations)
    assert_same(take(Items(), augmentations), expected)
    assert_same(take(files(tmp_path), augmentations), expected)
    torch.testing.assert_close(take(Items(PIXELS / 255), augmentations), expected)
    cfg, plan = config(augmentations, "DATASETS.CACHE", "true"), BatchPlan(7, test_batch_size=8)
    cached = build_image_loader(cfg, files(tmp_path), plan, PLAIN, num_classes=20)
    for path in tmp_path.iterdir():
        path.unlink()
    assert_same(next(cached.steps(3))[0].batch, [part[3] for part in expected])


@pytest.mark.parametrize("kind", ["resident", "files", "noisy"])
def test_samples_do_not_depend_on_ranks_chunks_workers_or_the_first_step(tmp_path, kind):
    noisy = Noisy(PIXELS, LABELS, CLASSES)
    dataset = {"resident": resident(), "files": files(tmp_path, "jpg"), "noisy": noisy}[kind]
    listed = PER_SAMPLE if kind == "resident" else PER_SAMPLE.replace("[", "[RandomRotation, ")
    listed = listed.replace("RandomRotation", "{NAME: RandomRotation, ARGS: {degrees: 30}}")
    state, whole = torch.get_rng_state(), take(dataset, listed)
    assert torch.equal(torch.get_rng_state(), state)
    ranks = [take(dataset, listed, rank=rank, world_size=3) for rank in range(3)]
    assert_same([torch.cat(parts, dim=1) for parts in zip(*ranks, strict=True)], whole)
    assert_same(take(dataset, listed, num_workers=2, accumulation_steps=3), whole)
    assert_same(take(dataset, listed, count=2, start=3), [part[3:] for part in whole])
    assert not torch.equal(take(dataset, listed, seed=1)[0], whole[0])


def test_batches_outlive_the_buffers_that_workers_reuse():
    maker = BatchMaker([Pipeline((), PLAIN, normalize=False)])
    loader = ImageLoader(Items(), BatchPlan(4, num_workers=1), maker)
    for (chunk,) in list(itertools.islice(loader.steps(0), 12)):
        assert_same(chunk.batch[0], PIXELS[chunk.batch[1]])


def test_mixing_resumes_and_precedes_the_split_into_chunks():
    listed = "[horizontal_flip, dual_cutout, mixup, ricap, cutout]"
    images, targets = whole = take(resident(), listed)
    assert (images.shape, targets.shape) == ((5, 7, 6, 12, 16), (5, 7, 20))
    assert_same(take(resident(), listed, 2, 3, accumulation_steps=2), [part[3:] for part in whole])


def test_mixing_differs_by_rank_and_step():
    ranks = [take(resident(), "[mixup]", size=20, rank=rank, world_size=2) for rank in range(2)]
    shares = torch.cat([targets.amax(2).amin(1) for _, targets in ranks])
    assert len(shares.unique()) == 10


@pytest.mark.parametrize("name", ["RandAugment", "trivialaugmentwide", "RandomResizedCrop"])
def test_a_torchvision_transform_draws_afresh_for_each_sample(name):
    copies = Items(PIXELS[:1].expand(20, -1, -1, -1))
    images, _ = take(copies, f"[{name}]", count=1, size=20)
    assert images.shape[2:] == (3, 12, 16)
    assert len(images[0].unique(dim=0)) > 10


def test_a_transform_that_sets_the_size_sees_the_whole_image():
    spec = ImageSpec((6, 6), 3, 0, 1 / 255)
    images, labels = take(Items(), "[CenterCrop]", spec=spec)
    torch.testing.assert_close(images, PIXELS[labels][..., 3:9, 5:11].float())


def test_a_plugins_callable_runs_in_its_place_and_cannot_harm_the_dataset():
    def mark_left(image):
        image[:, :, 0] = 7
        return image

    before = PIXELS.clone()
    (flip,) = build_augmentations(config("[{NAME: horizontal_flip, ARGS: {p: 1}}]"), PLAIN)
    assert take(Items(), [mark_left, flip])[0][..., -1].round().eq(7).all()
    assert take(Items(), [flip, mark_left])[0][..., 0].round().eq(7).all()
    assert torch.equal(PIXELS, before)


def test_large_images_are_flipped_like_small_ones():
    large = PIXELS.repeat(1, 1, 8, 8)
    spec = ImageSpec((96, 128), 3, 0, 1 / 255)
    images, _ = take(Items(large), "[horizontal_flip]", spec=spec)
    assert_same(images[..., :12, :16], take(resident(), "[horizontal_flip]")[0])


def test_reduced_decoding_moves_no_point_by_a_whole_output_pixel(tmp_path):
    ys, xs = np.mgrid[:203, :251].astype(np.uint8)  # a pixel's colour is its position
    ramp = Image.fromarray(np.dstack([ys, xs, ys * 0]))
    exif = Image.Exif()
    exif[274] = 6
    ramp.save(tmp_path / "a.jpg", quality=100, subsampling=0, exif=exif)
    dataset, spec = ImageFiles([tmp_path / "a.jpg"] * 7), ImageSpec((16, 16), 3, 0, 1 / 255)
    decoded = Items([dataset[0][0]] * 7, [-1] * 7)
    for listed in "[random_resized_crop]", "[]":
        fast, full = (take(d, listed, spec=spec, classes=0)[0] for d in (dataset, decoded))
        fast, full = fast[:, :, :2], full[:, :, :2]
        pixel = (full.amax((3, 4)) - full.amin((3, 4))) / 15
        assert not torch.equal(fast, full)
        assert ((fast - full).abs().amax((3, 4)) < pixel).all()


@pytest.mark.parametrize("kind", [Items, lambda x, y: ResidentImages(x, y, "ab")])
@pytest.mark.parametrize(
    "listed",
    [
        "[random_crop, horizontal_flip]",
        "[random_resized_crop, horizontal_flip]",
        "[horizontal_flip, random_crop, random_resized_crop]",
        "[{NAME: RandomRotation, ARGS: {degrees: 90}}, random_crop]",
    ],
)
def test_masks_move_with_their_images_and_padding_is_ignored(kind, listed):
    masks = (PIXELS[:, 0, :2, :3] > 127).repeat_interleave(12, 1).repeat_interleave(12, 2).long()
    images = (100 + 100 * masks[:, None]).byte()
    moved, targets = take(kind(images, masks), listed, spec=ImageSpec((24, 30), 1, 0, 1 / 255))
    shown = (moved[:, :, 0] / 100).round().long() - 1
    assert targets.shape == (5, 7, 24, 30) and targets.dtype == torch.int64
    assert (shown.masked_fill(shown < 0, 255) == targets).float().mean() > 0.98
    assert (targets == 255).any() == ("random_crop" in listed)


class Roll(BatchTransform):
    def __call__(self, images, draws):
        return images.roll(1, 3)


@pytest.mark.parametrize("listed", ["[mixup]", "[RandAugment]", [Roll()], [torch.fliplr]])
def test_a_transform_that_would_leave_the_mask_behind_is_refused(listed):
    with pytest.raises(UserError, match="cannot move a mask"):
        take(Items(PIXELS, PIXELS[:, 0] % 2), listed)


@pytest.mark.parametrize(
    ("dataset", "listed", "message"),
    [
        (Items(), "[cutout, RandAugment]", "list RandAugment before Cutout"),
        (Items(), "[Normalize]", "INPUT.MEAN"),
        (Items(), "[{NAME: mixup, ARGS: {alpha: 0}}]", "AUGMENTATIONS.0.*alpha is 0.* above 0"),
        (Items(), "[{NAME: mixup, ARGS: {alpha: .inf}}]", "alpha is inf"),
        (Items(), "[{NAME: random_resized_crop, ARGS: {ratio: [1, .inf]}}]", "ratio must be"),
        (Items(), "[{NAME: random_erasing, ARGS: {tries: 5000}}]", "from 1 to 1000"),
        (Items(), "[dual_cutout, color_jitter]", "hue needs RGB"),
        (Items(targets=[[1] * (1 + i) for i in range(20)]), "[]", "same length for every image"),
        (Items(targets=[[[1], [1, 2]]] * 20), "[]", "label must be a number"),
        (Items(), "[RandAugmnet]", "Did you mean RandAugment"),
        (Items(), [lambda image: image + 0.5], "divide by 255"),
        (Items(), [lambda image: None], "must return one image"),
        (Items(), [lambda image: image[:, random.randrange(9) :]], "different sizes"),
        (Items(targets=LABELS + 10), "[]", "numbered from 0 to 19"),
        (Items(targets=CLASSES), "[]", "label must be a number"),
        (Items(targets=PIXELS[:, 0, :5]), "[]", r"its mask is of size \(5, 16\)"),
    ],
)
def test_mistakes_are_explained(dataset, listed, message):
    with pytest.raises(UserError, match=message):
        take(dataset, listed)


def test_an_interpolation_that_a_dataset_or_model_prefers_is_checked():
    with pytest.raises(UserError, match=r"INPUT.INTERPOLATION must be .*lanczos"):
        describe_images(get_cfg(), resident(), {"interpolation": "lanczos"})


@pytest.mark.parametrize("size", [(50, 37), (31, 90)])
def test_evaluation_resizes_and_crops_as_torchvision_does(size):
    from torchvision import transforms

    image = Image.fromarray(PIXELS[0].permute(1, 2, 0).numpy()).resize(size)
    reference = transforms.Compose([transforms.Resize(16), transforms.CenterCrop(14)])
    expected = transforms.PILToTensor()(reference(image)).float()
    result = ImageSpec((14, 14), 3, 0, 1 / 255, crop_fraction=0.875).preprocess(image)
    torch.testing.assert_close(result, expected, atol=1.01, rtol=0)


def test_a_very_long_image_is_not_blown_up():
    strip = torch.zeros(1, 1, 3_000_000, dtype=torch.uint8)
    assert ImageSpec((224, 224), 3, 0, 1).preprocess(strip).shape == (3, 224, 224)


@pytest.mark.parametrize("world_size", [3, 21])
def test_evaluation_shards_cover_the_data_once_and_match_prediction(tmp_path, world_size):
    spec = ImageSpec((8, 8), 1, 0.5, 0.25)
    expected = torch.stack([spec.preprocess(image) for image in PIXELS]), LABELS
    plans = [
        BatchPlan(1, test_batch_size=3, rank=r, world_size=world_size) for r in range(world_size)
    ]
    for dataset in resident(), files(tmp_path):
        batches = [batch for plan in plans for batch in image_eval_batches(dataset, plan, spec)]
        assert_same([torch.cat(part) for part in zip(*batches, strict=True)], expected)


def test_a_stream_of_images_is_augmented_and_resumes():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(PIXELS, LABELS.tolist(), strict=True)

    cfg = config("[random_crop, mixup]")
    first, second = (
        build_image_loader(cfg, Stream(), BatchPlan(8), PLAIN, num_classes=20) for _ in range(2)
    )
    steps = first.steps(0)
    assert next(steps)[0].batch[1].sum(0).tolist() == pytest.approx([1] * 8 + [0] * 12)
    second.load_state_dict(first.state_dict())
    assert_same(next(second.steps(1))[0].batch, next(steps)[0].batch)


@pytest.mark.gpu
@pytest.mark.parametrize("dataset", [resident(), Items()])
def test_a_gpu_gives_the_cpus_batches(dataset):
    listed = PER_SAMPLE.replace("]", ", mixup, cutmix, ricap]")
    on_gpu = take(dataset, listed, device=device.select("auto"))
    torch.testing.assert_close(on_gpu, take(dataset, listed), atol=1.01, rtol=0)
