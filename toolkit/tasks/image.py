"""The data wiring that every task on images shares."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import (
    BatchPlan,
    ImageFile,
    ImageFiles,
    ImageSpec,
    TrainLoader,
    build_dataset,
    build_image_loader,
    describe_images,
    holds_out,
    image_eval_batches,
    join_and_split,
    match_classes,
)
from toolkit.data.images.datasets.label_columns import TargetKind
from toolkit.data.images.spec import configured_fields

from .task import Task


class ImageTask(Task):
    """A task whose batches are `(images, targets)`, with normalised images (N, C, H, W).

    It reads folders, CSV files and registered datasets, holds out `DATASETS.VAL_FRACTION` or a
    fold, and applies the `INPUT` keys. `info` holds the preprocessing, so a checkpoint can predict
    by itself.

    Attributes:
        held_out_name: what results call the part that `VAL_FRACTION` or `FOLDS` holds out.
        target_kind: whether a CSV file gives each image a `class`, `numbers` or `sets` of labels.
    """

    held_out_name = "held_out"
    target_kind: ClassVar[TargetKind] = "class"

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        # `info` may be a checkpoint's, which is now evaluated with other INPUT keys.
        self.info |= ImageSpec.from_info(self.info | self.configured_preprocessing()).to_info()

    def configured_preprocessing(self) -> dict[str, Any]:
        """The fields of `ImageSpec` that take priority over `info`: those of the `INPUT` keys."""
        return configured_fields(self.cfg)

    @functools.cached_property
    def spec(self) -> ImageSpec:
        """The preprocessing."""
        return ImageSpec.from_info(self.info)

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> Any:
        return build_dataset(cfg, spec, key, targets=cls.target_kind)

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> Any:
        return cls._build_splits(cfg)[0] if cls.needs_data or cfg.DATASETS.TRAIN else None

    @classmethod
    def _build_splits(cls, cfg: CfgNode) -> tuple[Any, Any]:
        parts = [cls.build_dataset(cfg, spec, "DATASETS.TRAIN") for spec in cfg.DATASETS.TRAIN]
        return cls.split_parts(cfg, parts)

    @classmethod
    def split_parts(cls, cfg: CfgNode, parts: list[Any]) -> tuple[Any, Any]:
        """The datasets of `DATASETS.TRAIN` as one to train on, and one that is held out or None."""
        return join_and_split(cfg, parts)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        return super().describe(cfg, dataset) | describe_images(cfg, dataset).to_info()

    def checked(self, dataset: Any, key: str) -> Any:
        """`dataset` with its classes numbered as the task's. `key` names it in a refusal."""
        classes = self.info.get("classes")
        return match_classes(dataset, classes, key) if classes else dataset

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        if split == "VAL" and holds_out(self.cfg) and self.needs_data:
            datasets = {self.held_out_name: self._build_splits(self.cfg)[1]}
        else:
            datasets = super().build_eval_datasets(split)
        for dataset in datasets.values():
            self._try_examples(dataset)
        return {
            name: self.checked(dataset, f"DATASETS.{split}: {name}")
            for name, dataset in datasets.items()
        }

    def _try_examples(self, dataset: Any) -> None:
        """Refuse now any file whose bands or depth do not suit the model, if all were read."""
        for path in dataset.examples if isinstance(dataset, ImageFiles) else ():
            self.spec.decode_unless_jpeg(ImageFile(path))

    def loader_options(self) -> dict[str, Any]:
        """More arguments for `build_image_loader` and `image_eval_batches`."""
        return {}

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        if dataset is None:
            return super().build_train_loader(dataset, plan)
        # Resumed or fine-tuned, the classes are the checkpoint's, whatever order the data has now.
        dataset = self.checked(dataset, "DATASETS.TRAIN")
        self._try_examples(dataset)
        sampler, options = self.build_sampler(dataset), self.loader_options()
        return build_image_loader(self.cfg, dataset, plan, self.spec, sampler, **options)

    def build_eval_loader(self, dataset: Any, plan: BatchPlan) -> Iterable[Any]:
        return image_eval_batches(dataset, plan, self.spec, **self.loader_options())

    def input_images(self, batch: Any) -> Tensor | None:
        return self.spec.to_uint8(batch[0][:, : self.spec.in_channels]) / 255

    def example_inputs(self) -> tuple[Any, ...] | None:
        device = next((parameter.device for parameter in self.parameters()), None)
        return (torch.zeros(1, self.spec.in_channels, *self.spec.image_size, device=device),)

    def preprocess(self, image: Any) -> Tensor:
        """A path, a PIL image or a C×H×W tensor, as evaluation would give it to the model."""
        return self.spec.preprocess(image)
