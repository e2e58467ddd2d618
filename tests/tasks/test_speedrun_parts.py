"""Initialisation from data, the alternating flip, test views and AMP's `auto`."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from toolkit.checkpoint import read_checkpoint
from toolkit.config import get_cfg, load_config
from toolkit.data import (
    BatchPlan,
    ImageSpec,
    ResidentImages,
    build_image_loader,
)
from toolkit.engine import DefaultTrainer, fit, load_task
from toolkit.modeling import PatchWhitening
from toolkit.testing import run_difference
from toolkit.utils import UserError

SPEC = ImageSpec(image_size=(1, 2), in_channels=1, mean=(0.0,), std=(1.0,))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def speedrun(tmp_path):
    """The overrides that shrink the recipe to a few photos."""
    for index in range(12):
        (folder := tmp_path / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = torch.randint(256, (8, 8, 3), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(folder / f"{index}.png")
    words = "MODEL.ARGS.widths [8,8] SOLVER.IMS_PER_BATCH 6 SOLVER.ACCUMULATION_STEPS 1"
    words += " SOLVER.MAX_EPOCHS 4 SOLVER.CHECKPOINT_PERIOD 3 DATALOADER.NUM_WORKERS 0"
    photos = tmp_path / "photos"
    return [*words.split(), "DATASETS.TRAIN", photos, "DATASETS.TEST", photos]


def trainer(name, *opts, **options):
    return DefaultTrainer(load_config("cifar10/speedrun", ["OUTPUT_DIR", name, *opts]), **options)


def test_whitening_is_fitted_to_the_inputs_that_reach_it():
    images = torch.randn(300, 3, 6, 6).cumsum(1).cumsum(3)
    model = nn.Sequential(nn.Softsign(), PatchWhitening(3, eps=0), nn.Flatten(), nn.Linear(600, 2))
    fit(model, (images, torch.arange(300) % 2), overrides={"SOLVER.MAX_ITER": 1})
    outputs = functional.conv2d(functional.softsign(images), model[1].filters)
    positive, negative = outputs.transpose(0, 1).flatten(1).chunk(2)
    moments = positive @ positive.T / positive.shape[1]
    torch.testing.assert_close(moments, torch.eye(12), atol=1e-4, rtol=0)
    torch.testing.assert_close(negative, -positive)
    filters = model[1].filters.clone()
    fit(model, (images * 9, torch.arange(300) % 2), overrides={"SOLVER.MAX_ITER": 1})
    assert torch.equal(model[1].filters, filters)


def test_a_module_of_ones_own_sees_a_sample_from_all_over_the_data():
    class Centred(nn.Linear):
        def initialize_from_data(self, inputs):
            self.seen = inputs[:, 0].tolist()

    model, ordered = Centred(1, 1), torch.arange(1000.0)[:, None]
    overrides = {"SOLVER.MAX_ITER": 1, "MODEL.INIT_SAMPLES": 250, "SOLVER.BASE_LR": 0}
    fit(model, (ordered, ordered), overrides=overrides)
    assert len(set(model.seen)) == 250 and 400 < np.mean(model.seen) < 600


def test_loaded_weights_are_not_initialised_again(speedrun):
    trainer("first", *speedrun).train()
    stored = read_checkpoint("first/model_final.pth")["model"]["body.0.0.filters"]
    other = [*speedrun, "MODEL.INIT_SAMPLES", 2]
    assert not torch.equal(trainer("fresh", *other).model.body[0][0].filters, stored)
    loaded = trainer("tuned", *other, "MODEL.WEIGHTS", "first/model_final.pth")
    assert torch.equal(loaded.model.body[0][0].filters, stored)


@pytest.mark.parametrize("fast", [True, False])
def test_amp_auto_is_recorded_and_kept_on_another_processor(speedrun, monkeypatch, fast):
    monkeypatch.setattr("toolkit.utils.device.has_fast_bfloat16", lambda device: fast)
    trainer("whole", *speedrun).train()
    assert load_config("whole/config.yaml").SOLVER.AMP.ENABLED is fast
    monkeypatch.setattr("toolkit.utils.device.has_fast_bfloat16", lambda device: not fast)
    trainer("resumed", *speedrun, resume_from="whole/model_0000002.pth").train()
    assert load_config("resumed/config.yaml").SOLVER.AMP.ENABLED is fast
    assert run_difference("whole", "resumed") is None


@pytest.mark.slow
def test_the_recipe_resumes_exactly_on_two_processes(speedrun, job):
    """The resume crosses the step at which the whitening group stops."""
    run = job("run", *speedrun, procs=2, config="cifar10/speedrun").wait()
    whole = read_checkpoint("run/model_final.pth")["model"]
    for name in "model_final.pth", "model_0000005.pth", "model_best.pth", "results.json":
        (run.log.parent / "run" / name).unlink(missing_ok=True)
    assert (
        "after 3 steps" in job("run", *speedrun, procs=2, config="cifar10/speedrun").wait().output
    )
    resumed = read_checkpoint("run/model_final.pth")["model"]
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_six_views_have_the_stated_weights(speedrun):
    trainer("run", *speedrun).train()
    task, images = load_task("run/model_final.pth"), torch.randn(5, 3, 8, 8)
    padded = torch.from_numpy(np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)], "reflect"))
    views = [images, images, padded[..., :8, :8], padded[..., 2:, 2:]]
    with torch.no_grad():
        each = [task.model(v).softmax(1) for view in views for v in (view, view.flip(3))]
        torch.testing.assert_close(task.predict(images), sum(each) / 8)
    with pytest.raises(UserError, match=r"TEST.SHIFT is 8 pixels"):
        trainer("far", *speedrun, "TEST.SHIFT", 8)


def flips_by_epoch(resident=True, seed=0, world_size=1):
    """Whether each of 400 images is mirrored, in each of three epochs."""
    pixels = torch.tensor([0, 255], dtype=torch.uint8).repeat(400, 1, 1, 1)
    dataset = ResidentImages(pixels, torch.arange(400), [str(index) for index in range(400)])
    dataset = dataset if resident else list(zip(pixels, range(400), strict=True))
    cfg = get_cfg()
    cfg.INPUT.AUGMENTATIONS = ["alternating_flip"]
    flipped = torch.zeros(3, 400, dtype=torch.bool)
    for rank in range(world_size):
        plan = BatchPlan(100, seed=seed, rank=rank, world_size=world_size)
        loader = build_image_loader(cfg, dataset, plan, SPEC)
        for step, (chunk,) in enumerate(itertools.islice(loader.steps(0), 12)):
            images, indices = chunk.batch
            flipped[step // 4, indices] = images[:, 0, 0, 0] > 0
    return flipped


def test_the_flip_alternates_for_each_image_from_a_random_start():
    first, second, third = flipped = flips_by_epoch()
    assert torch.equal(second, ~first) and torch.equal(third, first)
    for other in torch.ones(400), first.roll(1), flips_by_epoch(seed=1)[0]:
        assert 160 < (first == other).sum() < 240
    assert torch.equal(flips_by_epoch(resident=False, world_size=3), flipped)


def test_a_stream_refuses_the_alternating_flip():
    cfg, stream = load_config("cifar10/speedrun"), torch.utils.data.ChainDataset([])
    with pytest.raises(UserError, match="follows each sample from epoch to epoch"):
        build_image_loader(cfg, stream, BatchPlan(2), SPEC)
