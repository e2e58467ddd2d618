"""Image regression: one or several numbers for each image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.utils import PredictionRequest, UserError

from .predicting import predict_files
from .task import TASK_REGISTRY, Info
from .vectors import Targets, VectorTask, targets_of

_STRATA = 10
# The smallest standard deviation, as a share of the mean, at which float32 can still distinguish
# about a hundred levels.
_LEAST_SPREAD = 1e-5


@TASK_REGISTRY.register(name="regression")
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
    def split_strata(cls, dataset: Any) -> np.ndarray:
        """Return the decile of the first target in which each sample lies."""
        table, rows = targets_of(dataset)
        values = table[rows, 0]
        return np.searchsorted(np.quantile(values, np.arange(1, _STRATA) / _STRATA), values)

    @classmethod
    def describe_targets(cls, targets: Targets, names: list[str]) -> dict[str, Any]:
        """Return each target's mean and standard deviation. Refuse a target that hardly varies."""
        values = targets.table[targets.rows]
        means, spreads = values.mean(0).tolist(), values.std(0).tolist()
        for name, mean, spread in zip(names, means, spreads, strict=True):
            if spread <= _LEAST_SPREAD * abs(mean):
                raise UserError(
                    f"DATASETS.TRAIN: {name} hardly varies (mean {mean:.9g}, deviation "
                    f"{spread:.3g}). Leave that column out, or subtract a constant from it."
                )
        return {"target_mean": means, "target_std": spreads}

    def loss_targets(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return (super().loss_targets(batch) - self.target_mean) / self.target_std

    def inference(self, batch: tuple[Tensor, Any]) -> Tensor:
        """Return the predicted numbers (N, K), in the data's own units."""
        return super().inference(batch) * self.target_std + self.target_mean

    def default_evaluators(self) -> list[Any]:
        return ["numbers"]

    def predict(self, images: Tensor) -> Tensor:
        """Return the numbers (N, K) for preprocessed images (N, C, H, W). Use eval mode."""
        return self.inference((self.laid_out(images), None))

    def write_predictions(self, request: PredictionRequest) -> None:

        names = self.info["targets"]

        def describe(row: Sequence[Any]) -> str:
            return f"{row[0]}  " + ", ".join(map("{} {:.7g}".format, names, row[1:]))

        rows = ([path, *row.numpy()] for path, row in predict_files(self, request, names))
        request.write_rows(["path", *names], rows, describe)
