"""The `supervised` task, with the loaders that move a mask along with its image."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import (
    BatchPlan,
    ImageSpec,
    TrainLoader,
    build_image_loader,
    describe_images,
    image_eval_batches,
)
from toolkit.tasks import TASK_REGISTRY, SupervisedTask
from toolkit.utils import UserError

from .evaluators import IGNORE, Overlays


@TASK_REGISTRY.register(name="segmentation")
class SegmentationTask(SupervisedTask):
    """Learns a class for each pixel, from datasets of (image, mask) that list their `classes`."""

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self.spec = ImageSpec.from_info(info)
        if getattr(self.criterion, "ignore_index", IGNORE) != IGNORE:
            raise UserError(f"Masks mark ignored pixels with {IGNORE}. Set LOSS.ARGS.ignore_index.")

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        if cfg.DATASETS.VAL_FRACTION:
            raise UserError("DATASETS.VAL_FRACTION needs one label per image. Use DATASETS.VAL.")
        info = super().describe(cfg, dataset) | describe_images(cfg, dataset).to_info()
        for part in getattr(dataset, "datasets", [dataset]):
            _check_dataset(part, info.get("classes"), "DATASETS.TRAIN")
        return info

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        datasets = super().build_eval_datasets(split)
        for dataset in datasets.values():
            _check_dataset(dataset, self.info["classes"], f"DATASETS.{split}")
        return datasets

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        sampler = self.build_sampler(dataset)
        return build_image_loader(self.cfg, dataset, plan, self.spec, sampler, mask_fill=IGNORE)

    def build_eval_loader(self, dataset: Any, plan: BatchPlan) -> Iterable[Any]:
        return image_eval_batches(dataset, plan, self.spec)

    def default_evaluators(self) -> list[Any]:
        return ["mean_iou"]

    def build_evaluators(self, name: str, dataset: Any, output_dir: Path | None) -> list[Any]:
        evaluators = super().build_evaluators(name, dataset, output_dir)
        return [*evaluators, Overlays(name, self.spec, output_dir)]

    def input_images(self, batch: Any) -> Tensor:
        return self.spec.to_uint8(batch[0]) / 255


def _check_dataset(dataset: Any, classes: list[str] | None, key: str) -> None:
    if not hasattr(dataset, "classes") or isinstance(dataset[0][1], int):
        raise UserError(f"{key} needs (image, mask) items and `classes`, as mask_folders has.")
    if list(dataset.classes) != classes:
        raise UserError(f"{key} has the classes {dataset.classes}. Give it the model's: {classes}.")
