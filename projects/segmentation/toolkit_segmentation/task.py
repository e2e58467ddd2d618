"""The `supervised` task, with the loaders that move a mask along with its image."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset

from toolkit.config import CfgNode
from toolkit.data import split_validation
from toolkit.tasks import TASK_REGISTRY, ImageTask, SupervisedTask
from toolkit.utils import UserError

from .evaluators import IGNORE, Overlays


@TASK_REGISTRY.register(name="segmentation")
class SegmentationTask(ImageTask, SupervisedTask):
    """Learns a class for each pixel, from datasets of (image, mask) that list their `classes`."""

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        if getattr(self.criterion, "ignore_index", IGNORE) != IGNORE:
            raise UserError(f"Masks mark ignored pixels with {IGNORE}. Set LOSS.ARGS.ignore_index.")

    @classmethod
    def split_parts(cls, cfg: CfgNode, parts: list[Any]) -> tuple[Any, Any]:
        for part in parts:
            _check_dataset(part, list(getattr(parts[0], "classes", ())), "DATASETS.TRAIN")
        if not parts:
            return None, None
        return split_validation(cfg, ConcatDataset(parts) if len(parts) > 1 else parts[0])

    def checked(self, dataset: Any, key: str) -> Any:
        """Masks are not renumbered, so their classes must be the model's, in its order."""
        for part in getattr(dataset, "datasets", [dataset]):
            _check_dataset(part, self.info["classes"], key)
        return dataset

    def default_evaluators(self) -> list[Any]:
        return ["mean_iou"]

    def build_evaluators(self, name: str, dataset: Any, output_dir: Path | None) -> list[Any]:
        evaluators = super().build_evaluators(name, dataset, output_dir)
        return [*evaluators, Overlays(name, self.spec, output_dir)]


def _check_dataset(dataset: Any, classes: list[str] | None, key: str) -> None:
    if not hasattr(dataset, "classes") or isinstance(dataset[0][1], int):
        raise UserError(f"{key} needs (image, mask) items and `classes`, as mask_folders has.")
    if list(dataset.classes) != classes:
        raise UserError(f"{key} has the classes {dataset.classes}. Give it the model's: {classes}.")
