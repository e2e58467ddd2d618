"""`ImageTask`: the datasets, preprocessing and loaders that all image tasks share."""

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
from toolkit.data.images.spec import configured_fields
from toolkit.data.targets import TargetKind

from .task import Task


class ImageTask(Task):
    """The base class of tasks whose batches are `(images, targets)`, with images (N, C, H, W).

    It reads folders, CSV files and registered datasets, holds out `DATASETS.VAL_FRACTION` or a
    fold, and augments and normalises the images as the `INPUT` keys say. The preprocessing is kept
    in `info`, so that a checkpoint alone is enough to predict. A subclass sets `self.model` and
    defines `loss`, as for any `Task`.

    Attributes:
        held_out_name: the name in the results of the data that `VAL_FRACTION` or `FOLDS` holds out.
        target_kind: what a CSV file gives for each image: one `class`, `numbers`, or `sets` of
            labels.
    """

    held_out_name = "held_out"
    sample_noun = "images"
    target_kind: ClassVar[TargetKind] = "class"

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        # `info` may come from a checkpoint that is now evaluated with other INPUT keys.
        self.info |= ImageSpec.from_info(self.info | self.configured_preprocessing()).to_info()

    def configured_preprocessing(self) -> dict[str, Any]:
        """Return the `ImageSpec` fields that the `INPUT` keys set. They override `info`."""
        return configured_fields(self.cfg)

    @functools.cached_property
    def spec(self) -> ImageSpec:
        """The preprocessing: the images' size, channels and normalisation."""
        return ImageSpec.from_info(self.info)

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> Any:
        """Build one entry of `DATASETS`: a registered dataset, a folder of images or a CSV file.

        The arguments are those of `Task.build_dataset`.

        Raises:
            UserError: if the entry names nothing that exists, or its data is empty or invalid.
        """
        return build_dataset(cfg, spec, key, targets=cls.target_kind)

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> Any:
        """Return `DATASETS.TRAIN` as one dataset, without the part that is held out."""
        return cls._build_splits(cfg)[0] if cls.needs_data or cfg.DATASETS.TRAIN else None

    @classmethod
    def _build_splits(cls, cfg: CfgNode) -> tuple[Any, Any]:
        parts = [cls.build_dataset(cfg, spec, "DATASETS.TRAIN") for spec in cfg.DATASETS.TRAIN]
        return cls.split_parts(cfg, parts)

    @classmethod
    def split_parts(cls, cfg: CfgNode, parts: list[Any]) -> tuple[Any, Any]:
        """Join `parts`, the datasets of `DATASETS.TRAIN`, and split off the held-out part.

        Returns:
            The dataset to train on, and the held-out dataset or None.
        """
        return join_and_split(cfg, parts)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        """Return the facts of `Task.describe`, and the preprocessing from `describe_images`."""
        return super().describe(cfg, dataset) | describe_images(cfg, dataset).to_info()

    def checked(self, dataset: Any, key: str) -> Any:
        """Return `dataset` with its classes numbered as in `info["classes"]`.

        Args:
            dataset: a dataset for training or evaluation.
            key: the dataset's name in error messages.

        Raises:
            UserError: if the dataset has a class that the task does not know.
        """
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
        """Decode a dataset's example files, to refuse unsuitable bands or depths before training.

        If all files were screened when the dataset was built, it has one example of each kind.
        """
        for path in dataset.examples if isinstance(dataset, ImageFiles) else ():
            self.spec.decode_unless_jpeg(ImageFile(path))

    def loader_options(self) -> dict[str, Any]:
        """Return more keyword arguments for `build_image_loader` and `image_eval_batches`."""
        return {}

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        if dataset is None:
            return super().build_train_loader(dataset, plan)
        # The task's classes may come from a checkpoint, and be in another order than the data's.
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
        """Turn a path, a PIL image or a C×H×W tensor into the normalised C×H×W of evaluation.

        Raises:
            UserError: if the image is unreadable, or has other bands or another depth than the
                training images.
        """
        return self.spec.preprocess(image)
