"""Our loader over the same folder, up to uint8 crops. There is no model."""

from dev.benchmarks.trial import Clock, Trial
from dev.benchmarks.workloads import JPEG_BATCH
from toolkit.config import get_cfg
from toolkit.data import (
    BatchPlan,
    build_augmentations,
    build_dataset,
    describe_images,
    is_map_dataset,
)
from toolkit.data.images.batching import BatchMaker
from toolkit.data.images.loader import ImageLoader
from toolkit.data.images.transforms.pipeline import Pipeline
from toolkit.engine import default_setup


def train(trial: Trial) -> None:
    cfg = get_cfg()
    cfg.DATASETS.TRAIN, cfg.INPUT.SIZE = trial.data, 224
    cfg.INPUT.AUGMENTATIONS = ["random_resized_crop", "horizontal_flip"]
    default_setup(cfg)
    dataset = build_dataset(cfg, cfg.DATASETS.TRAIN[0], "DATASETS.TRAIN")
    assert is_map_dataset(dataset)
    spec = describe_images(cfg, dataset, {"mean": 0.5, "std": 0.5})
    plan, clock = BatchPlan(JPEG_BATCH, num_workers=trial.workers), Clock(trial)
    pipeline = Pipeline(build_augmentations(cfg, spec), spec, normalize=False)
    loader = ImageLoader(dataset, plan, BatchMaker([pipeline]))
    for _ in loader.steps(0):
        clock.tick()
