"""Multi-label classification: any number of labels for each image."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from toolkit.evaluation.vectors import THRESHOLD, joined_labels
from toolkit.utils import CAVEAT, PredictionRequest, UserError

from .label_checks import combination_among
from .predicting import predict_files
from .task import TASK_REGISTRY
from .vectors import Targets, VectorTask, targets_of

logger = logging.getLogger(__name__)

_SHOWN = 20


@TASK_REGISTRY.register(name="multilabel")
class MultilabelTask(VectorTask):
    """Predicts for each label whether an image has it.

    A batch is `(images, targets)`, with images (N, C, H, W) and targets (N, K). The targets are 0
    or 1, or in between after mixup or CutMix. The model returns one logit for each label. If `LOSS`
    is `cross_entropy`, as by default, `binary_cross_entropy` is used instead.
    """

    target_kind = "sets"
    usual_loss = "binary_cross_entropy"

    @classmethod
    def split_strata(cls, dataset: Any) -> np.ndarray:
        """Return each sample's rarest label, so that both sides of a split get the rare labels."""
        targets = targets_of(dataset)
        rarest_first = np.argsort(_counts(targets), kind="stable")
        table = targets.table[:, rarest_first] > 0.5
        return np.where(table.any(1), table.argmax(1), -1).take(targets.rows)

    @classmethod
    def describe_targets(cls, targets: Targets, names: list[str]) -> dict[str, Any]:
        if not targets.table.any() or targets.table.min() < 0 or targets.table.max() > 1:
            raise UserError(
                "DATASETS.TRAIN must give each image a 0 or a 1 for every label, and some image a "
                "1. For one class per image, set TASK classification."
            )
        listed = ", ".join(map("{} ({})".format, names[:_SHOWN], _counts(targets)))
        more = ", ..." if len(names) > _SHOWN else ""
        logger.info("%d labels, with their images: %s%s", len(names), listed, more)
        if combined := combination_among(names):
            logger.warning(
                "The label %r looks like several. If it is, write all cells with one separator, "
                "or name it in DATASETS.TRAIN.0.ARGS.separator.",
                combined,
                extra=CAVEAT,
            )
        return {"classes": names}

    def default_evaluators(self) -> list[Any]:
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
            for path, row in predict_files(self, request, names)
        )
        request.write_rows(["path", "labels", *names], rows, describe)


def _counts(targets: Targets) -> np.ndarray:
    """Return the number of samples that have each label."""
    uses = np.bincount(targets.rows, minlength=len(targets.table))
    return np.array([uses[column > 0.5].sum() for column in targets.table.T])
