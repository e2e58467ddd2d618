"""What regression and multi-label classification share: a vector of targets for each image."""

import logging
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from toolkit.config import CfgNode
from toolkit.data import (
    build_dataset,
    describe_images,
    index_of,
    join,
)
from toolkit.data.images.datasets.base import read_item, split_item
from toolkit.data.images.datasets.vectors import FilesWithVectors, with_one_table
from toolkit.data.stream import first_items
from toolkit.modeling import LOSS_REGISTRY, model_preprocessing
from toolkit.utils import UserError, seeding

from .denominators import kind_of
from .image_model import ImageModelTask

logger = logging.getLogger(__name__)

_READ_OF_A_STREAM = 1024


class Targets(NamedTuple):
    """A dataset's targets. Those of sample i are `table[rows[i]]`."""

    table: np.ndarray
    rows: np.ndarray


def targets_of(dataset: Any) -> Targets:
    """Return a dataset's targets. If it does not list them, read them from its items.

    Of a stream, only the first items are read.
    """
    if isinstance(dataset, FilesWithVectors):
        return Targets(dataset.table, dataset.labels)
    with seeding.isolated_rng(0):
        if isinstance(dataset, IterableDataset):
            listed = [split_item(item)[1] for item in first_items(dataset, _READ_OF_A_STREAM)]
        else:
            listed = index_of(dataset).column("targets")
        if listed is None:
            listed = [read_item(dataset, index)[1] for index in range(len(dataset))]
    try:
        table = np.array(list(map(np.asarray, listed)), float).reshape(len(listed), -1)
    except (TypeError, ValueError):
        raise UserError(
            "Each item's target must be a number, or as many numbers as the others."
        ) from None
    is_finite = np.isfinite(table).all(1)
    if not is_finite.all():
        raise UserError(
            f"The target of sample {is_finite.argmin()} is not finite. Correct it, or leave it out."
        )
    return Targets(table, np.arange(len(table)))


class VectorTask(ImageModelTask):
    """The base of the tasks whose targets have shape (N, K). `info["targets"]` names the columns.

    Attributes:
        usual_loss: the loss that is used if `LOSS` is `cross_entropy`, which does not suit vectors.
    """

    usual_loss: ClassVar[str]

    def build_criterion(self) -> Any:
        if self.cfg.LOSS.NAME.lower() == "cross_entropy":
            logger.info("The loss is %s, since cross_entropy picks one class.", self.usual_loss)
            return self.build(LOSS_REGISTRY, self.usual_loss)
        criterion = super().build_criterion()
        if kind_of(criterion) == "classes":
            raise UserError(
                f"LOSS {self.cfg.LOSS.NAME} picks one class, which does not suit TASK "
                f"{self.cfg.TASK.NAME}. Set LOSS {self.usual_loss}."
            )
        return criterion

    # Data

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str, names: Sequence[str] = ()) -> Any:
        """Like `ImageTask.build_dataset`, with `names`, which an override must accept too.

        For validation and test data, `names` holds the model's target names, which help to read
        the file. For training data it is empty, because the model has not been built yet.
        """
        return build_dataset(cfg, spec, key, targets=cls.target_kind, names=names)

    @classmethod
    def join_datasets(cls, parts: list[Any]) -> Any:
        if all(isinstance(part, FilesWithVectors) for part in parts):
            return super().join_datasets(with_one_table(parts))
        if len({tuple(_names(part)) for part in parts}) > 1:
            raise UserError("The datasets of DATASETS.TRAIN must have the same `target_names`.")
        return join(parts)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        targets = targets_of(dataset)
        width = targets.table.shape[1]
        unnamed = ["target"] if width == 1 else [f"target_{column}" for column in range(width)]
        names = _names(dataset) or unnamed
        if len(names) != width:
            raise UserError(
                f"DATASETS.TRAIN names {len(names)} targets, but an item has {width}. TASK "
                f"{cfg.TASK.NAME} needs a CSV file, or items of an image and a vector."
            )
        preferred = model_preprocessing(cfg.MODEL, cfg.INPUT)
        if cls.target_kind == "numbers":
            preferred["crop_fraction"] = 1.0  # A position or a count may depend on the margins.
        spec = describe_images(cfg, dataset, preferred)
        return (
            {"targets": names, "num_classes": width}
            | cls.describe_targets(targets, names)
            | spec.to_info()
        )

    @classmethod
    def describe_targets(cls, targets: Targets, names: list[str]) -> dict[str, Any]:
        """Check the training targets, and return more entries for `info`."""
        raise NotImplementedError

    def build_eval_dataset(self, spec: CfgNode, key: str) -> Any:
        return self.build_dataset(self.cfg, spec, key, names=self.info["targets"])

    def checked(self, dataset: Any, key: str) -> Any:
        self._try_examples(dataset)
        names = self.info["targets"]
        if isinstance(dataset, FilesWithVectors):
            return dataset.with_columns(names, key)
        if _names(dataset) not in ([], names):
            raise UserError(
                f"{key} has the targets {_names(dataset)}. Give it the model's: {names}."
            )
        return dataset

    # Training

    def training_outputs(self, batch: Any) -> Tensor:
        return self.run_model(batch[0]).float()

    def loss_targets(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Return the floats (N, K) with which the loss compares the model's outputs."""
        return batch[1].float().reshape(len(batch[1]), -1)

    # Evaluation and prediction

    def inference(self, batch: tuple[Tensor, Any]) -> Tensor:
        """Return the outputs (N, K), averaged over the views of `TEST.FLIP` and `TEST.SHIFT`."""
        views = self.view_outputs(batch[0])
        return torch.stack([weight * outputs.float() for weight, outputs in views]).sum(0)

    def interpret(self, outputs: Tensor) -> dict[str, float]:
        """Turn one row (K,) of `predict` into a dict from each target's name to its value."""
        return dict(zip(self.info["targets"], outputs.tolist(), strict=True))


def _names(dataset: Any) -> list[str]:
    index = index_of(dataset)
    return index.target_names or index.classes
