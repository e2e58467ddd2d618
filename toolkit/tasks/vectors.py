"""Regression and multi-label classification: a vector of targets for each image."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from toolkit.config import CfgNode
from toolkit.data import DatasetLike, LabelledImages, build_dataset, describe_images, index_of, join
from toolkit.data.images.datasets.base import read_item, split_item
from toolkit.data.images.datasets.vectors import FilesWithVectors, with_one_table
from toolkit.data.stream import first_items
from toolkit.evaluation import EvaluatorSpecs
from toolkit.evaluation.vectors import THRESHOLD, joined_labels
from toolkit.modeling import LOSS_REGISTRY, model_preprocessing
from toolkit.utils import Batch, Info, PredictionRequest, UserError, log_caveat, logger, seeding

from .denominators import kind_of
from .image import ImageModelTask
from .label_checks import combination_among
from .predicting import predict_files
from .task import TASK_REGISTRY

_READ_OF_A_STREAM = 1024
_STRATA = 10
# The smallest standard deviation, as a share of the mean, at which float32 can still distinguish
# about a hundred levels.
_LEAST_SPREAD = 1e-5
_LABELS_SHOWN = 20


class Targets(NamedTuple):
    """A dataset's targets. Those of sample i are `table[rows[i]]`."""

    table: np.ndarray
    rows: np.ndarray


def targets_of(dataset: DatasetLike) -> Targets:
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
    def build_dataset(
        cls, cfg: CfgNode, spec: CfgNode, key: str, names: Sequence[str] = ()
    ) -> DatasetLike:
        """Like `ImageTask.build_dataset`, with `names`, which an override must accept too.

        For validation and test data, `names` holds the model's target names, which help to read
        the file. For training data it is empty, because the model has not been built yet.
        """
        return build_dataset(cfg, spec, key, targets=cls.target_kind, names=names)

    @classmethod
    def join_datasets(cls, parts: list[Any]) -> DatasetLike:
        if all(isinstance(part, FilesWithVectors) for part in parts):
            return super().join_datasets([*with_one_table(parts)])
        if len({tuple(_names(part)) for part in parts}) > 1:
            raise UserError("The datasets of DATASETS.TRAIN must have the same `target_names`.")
        return join(parts)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: DatasetLike) -> Info:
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
        info = cls.describe_targets(targets, names) | spec.to_info()
        return {"targets": names, "num_classes": width, **info}

    @classmethod
    def describe_targets(cls, targets: Targets, names: list[str]) -> Info:
        """Check the training targets, and return more entries for `info`."""
        raise NotImplementedError

    def build_eval_dataset(self, spec: CfgNode, key: str) -> DatasetLike:
        return self.build_dataset(self.cfg, spec, key, names=self.info["targets"])

    def checked(self, dataset: DatasetLike, key: str) -> DatasetLike:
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

    def training_outputs(self, batch: Batch) -> Tensor:
        return self.run_model(batch[0]).float()

    def loss_targets(self, batch: LabelledImages) -> Tensor:
        """Return the floats (N, K) with which the loss compares the model's outputs."""
        return batch[1].float().reshape(len(batch[1]), -1)

    # Evaluation and prediction

    def inference(self, batch: tuple[Tensor, object]) -> Tensor:
        """Return the outputs (N, K), averaged over the views of `TEST.FLIP` and `TEST.SHIFT`."""
        views = self.view_outputs(batch[0])
        return torch.stack([weight * outputs.float() for weight, outputs in views]).sum(0)

    def interpret(self, outputs: Tensor) -> dict[str, float]:
        """Turn one row (K,) of `predict` into a dict from each target's name to its value."""
        return dict(zip(self.info["targets"], outputs.tolist(), strict=True))


def _names(dataset: DatasetLike) -> list[str]:
    index = index_of(dataset)
    return index.target_names or index.classes


@TASK_REGISTRY.register("regression")
class RegressionTask(VectorTask):
    """Predicts one or several numbers for each image.

    A batch is `(images, targets)`, with images (N, C, H, W) and targets (N, K). The model and the
    loss work with targets that are scaled to mean 0 and standard deviation 1. Batches, evaluators,
    predictions and exported graphs all use the data's own units. If `LOSS` is `cross_entropy`, as
    by default, `mse` is used instead.
    """

    target_kind = "numbers"
    usual_loss = "mse"
    target_mean: Tensor
    target_std: Tensor

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        for name in "target_mean", "target_std":
            self.register_buffer(name, torch.tensor(self.info[name]), persistent=False)

    @classmethod
    def split_strata(cls, dataset: DatasetLike) -> np.ndarray:
        """Return the decile of the first target in which each sample lies."""
        table, rows = targets_of(dataset)
        values = table[rows, 0]
        return np.searchsorted(np.quantile(values, np.arange(1, _STRATA) / _STRATA), values)

    @classmethod
    def describe_targets(cls, targets: Targets, names: list[str]) -> Info:
        """Return each target's mean and standard deviation. Refuse a target that hardly varies."""
        values = targets.table[targets.rows]
        means = values.mean(0).tolist()
        spreads = values.std(0).tolist()
        for name, mean, spread in zip(names, means, spreads, strict=True):
            if spread <= _LEAST_SPREAD * abs(mean):
                raise UserError(
                    f"DATASETS.TRAIN: {name} hardly varies (mean {mean:.9g}, deviation "
                    f"{spread:.3g}). Leave that column out, or subtract a constant from it."
                )
        return {"target_mean": means, "target_std": spreads}

    def loss_targets(self, batch: LabelledImages) -> Tensor:
        return (super().loss_targets(batch) - self.target_mean) / self.target_std

    def inference(self, batch: tuple[Tensor, object]) -> Tensor:
        """Return the predicted numbers (N, K), in the data's own units."""
        return super().inference(batch) * self.target_std + self.target_mean

    def default_evaluators(self) -> EvaluatorSpecs:
        return ["numbers"]

    def predict(self, images: Tensor) -> Tensor:
        """Return the numbers (N, K) for preprocessed images (N, C, H, W). Use eval mode."""
        return self.inference((self.laid_out(images), None))

    def write_predictions(self, request: PredictionRequest) -> None:
        names = self.info["targets"]

        def describe(row: Sequence[object]) -> str:
            return f"{row[0]}  " + ", ".join(map("{} {:.7g}".format, names, row[1:]))

        rows = ([path, *row.numpy()] for path, row in predict_files(self, request))
        request.write_rows(["path", *names], rows, describe)


@TASK_REGISTRY.register("multilabel")
class MultilabelTask(VectorTask):
    """Predicts for each label whether an image has it.

    A batch is `(images, targets)`, with images (N, C, H, W) and targets (N, K). The targets are 0
    or 1, or in between after mixup or CutMix. The model returns one logit for each label. If `LOSS`
    is `cross_entropy`, as by default, `binary_cross_entropy` is used instead.
    """

    target_kind = "sets"
    usual_loss = "binary_cross_entropy"

    @classmethod
    def split_strata(cls, dataset: DatasetLike) -> np.ndarray:
        """Return each sample's rarest label, so that both sides of a split get the rare labels."""
        targets = targets_of(dataset)
        rarest_first = np.argsort(_counts(targets), kind="stable")
        table = targets.table[:, rarest_first] > 0.5
        return np.where(table.any(1), table.argmax(1), -1).take(targets.rows)

    @classmethod
    def describe_targets(cls, targets: Targets, names: list[str]) -> Info:
        if not targets.table.any() or targets.table.min() < 0 or targets.table.max() > 1:
            raise UserError(
                "DATASETS.TRAIN must give each image a 0 or a 1 for every label, and some image a "
                "1. For one class per image, set TASK classification."
            )
        listed = ", ".join(map("{} ({})".format, names[:_LABELS_SHOWN], _counts(targets)))
        more = ", ..." if len(names) > _LABELS_SHOWN else ""
        logger.info("%d labels, with their images: %s%s", len(names), listed, more)
        if combined := combination_among(names):
            log_caveat(
                "The label %r looks like several. If it is, write all cells with one separator, "
                "or name it in DATASETS.TRAIN.0.ARGS.separator.",
                combined,
            )
        return {"classes": names}

    def default_evaluators(self) -> EvaluatorSpecs:
        return ["multilabel"]

    def predict(self, images: Tensor) -> Tensor:
        """Return probabilities (N, K) for preprocessed images (N, C, H, W). Use eval mode."""
        return self.inference((self.laid_out(images), None)).sigmoid()

    def write_predictions(self, request: PredictionRequest) -> None:
        names = self.info["targets"]

        def describe(row: Sequence[Any]) -> str:
            pairs = sorted(zip(row[2:], names, strict=True), reverse=True)
            found = [f"{name} {share:.1%}" for share, name in pairs if share > THRESHOLD]
            return f"{row[0]}  {', '.join(found) or '(no label)'}"

        rows = (
            [path, joined_labels(names, row > THRESHOLD), *row.numpy()]
            for path, row in predict_files(self, request)
        )
        request.write_rows(["path", "labels", *names], rows, describe)


def _counts(targets: Targets) -> np.ndarray:
    """Return the number of samples that have each label."""
    uses = np.bincount(targets.rows, minlength=len(targets.table))
    return np.array([uses[column > 0.5].sum() for column in targets.table.T])
