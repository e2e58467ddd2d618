"""Evaluators for a vector of targets per sample: numbers, or a 0 or 1 for each label."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.utils import Metrics, comm

from .batches import IGNORED
from .evaluator import EVALUATOR_REGISTRY, PredictionEvaluator
from .reports import write_csv

Column = Tensor | list[Tensor]

#: A label is predicted if its probability is above this.
THRESHOLD = 0.5
_MOST_UNNAMED_COLUMNS = 10  # More than these are rather the pixels of a picture, or the like.


@dataclass
class _VectorEvaluator(PredictionEvaluator):
    names: Sequence[str] | None = None
    paths: Sequence[str] | None = None
    output_dir: Path | None = None

    def write(self, name: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Write a CSV report. Only the final evaluation has an `output_dir` to write it to."""
        if self.output_dir and comm.is_main_process():
            write_csv(self.output_dir / name, columns, rows)

    def write_samples(self, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        numbered = (
            [i, "" if self.paths is None else self.paths[i], *row] for i, row in enumerate(rows)
        )
        self.write("predictions.csv", ["index", "path", *columns], numbered)

    def names_of(self, targets: np.ndarray) -> list[str]:
        return list(self.names or map(str, range(targets.shape[1])))


@EVALUATOR_REGISTRY.register("numbers")
@EVALUATOR_REGISTRY.register("regression")
class RegressionEvaluator(_VectorEvaluator):
    """Report `mse`, `mae`, `median_ae`, `rmse` and `r2` for predictions of numbers.

    Predictions may have any shape, and the targets must have as many values. Each value of a sample
    is a column. As in scikit-learn, `rmse` and `r2` are means over the columns. Columns that have
    names, or are ten at most, are also reported one by one, as in `mae_<name>`.

    The best weights are chosen by `mse`. With `names` they are chosen by `mae` for one column, and
    by `r2` for several, because these may be in different units.

    Args:
        names: the names of the columns. The default is their numbers.
        paths: each sample's file, in the dataset's order, for `predictions.csv`.
        output_dir: the folder for `predictions.csv`. With None, no file is written.
    """

    def compute(self, outputs: Column, targets: Column) -> Metrics:
        predicted = _as_table(outputs)
        true = _as_table(targets)
        errors = np.abs(predicted.reshape(true.shape) - true)
        squared = np.square(errors).mean(0)
        variance = true.var(0)
        # As in scikit-learn, r2 for a constant target is 1 if it is predicted exactly, and else 0.
        unexplained = np.divide(squared, variance, out=np.sign(squared), where=variance > 0)
        each = {"mae": errors.mean(0), "rmse": np.sqrt(squared), "r2": 1 - unexplained}
        metrics = {metric: values.mean() for metric, values in ({"mse": squared} | each).items()}
        metrics["median_ae"] = np.median(errors)
        if self.names:
            self.best_metric = "r2" if len(self.names) > 1 else "mae"
        if self.names or true.shape[1] <= _MOST_UNNAMED_COLUMNS:
            names = self.names_of(true)
            if len(names) > 1:
                metrics |= {
                    f"{metric}_{name}": each[metric][i]
                    for metric in each
                    for i, name in enumerate(names)
                }
            header = [*names, *(f"predicted_{name}" for name in names)]
            self.write_samples(header, np.hstack([true, predicted]).astype(np.float32))
        # A higher value is better for the names that are listed as both.
        self.lower_is_better = tuple(metrics)
        self.higher_is_better = tuple(name for name in metrics if name.startswith("r2"))
        return metrics | {"num_samples": len(targets)}


def _as_table(column: Column) -> np.ndarray:
    """Return a row for each sample, or for each value if the samples differ in shape."""
    if isinstance(column, list):
        column = torch.cat([sample.flatten() for sample in column])
    return column.double().reshape(len(column), -1).numpy()


@EVALUATOR_REGISTRY.register("binary")
@dataclass
class BinaryEvaluator(PredictionEvaluator):
    """Report `accuracy`, `auroc`, `f1`, `precision` and `recall` for two classes.

    It takes one logit or two for each sample, and targets of 0 and 1. Class 1 is the positive one.
    `auroc` is NaN if the data has only one class.

    Args:
        probabilities: whether the model gives probabilities instead of logits.
        ignore_index: samples with this label are not scored.
    """

    best_metric = "accuracy"
    fills_gaps = True

    probabilities: bool = False
    ignore_index: int = IGNORED

    def compute(self, outputs: Column, targets: Column) -> Metrics:
        scores = _as_table(outputs)
        labels = _as_table(targets)
        threshold = THRESHOLD if self.probabilities else 0.0
        if scores.shape[1] == 2:
            scores = np.diff(scores)
            threshold = 0.0
        is_scored = labels != self.ignore_index
        scores = scores[is_scored]
        true = labels[is_scored] > THRESHOLD
        chosen = scores > threshold
        positives = true.sum()
        correct = (true & chosen).sum()
        # AUROC is the chance that a positive sample outscores a negative one. A tie counts half.
        negatives = np.sort(scores[~true])
        wins = sum(negatives.searchsorted(scores[true], side).sum() for side in ("left", "right"))
        pairs = 2 * len(negatives) * positives
        return {
            "accuracy": (true == chosen).mean(),
            "auroc": wins / pairs if pairs else np.nan,
            "f1": 2 * correct / max(positives + chosen.sum(), 1),
            "precision": correct / max(chosen.sum(), 1),
            "recall": correct / max(positives, 1),
            "num_samples": len(true),
        }


@EVALUATOR_REGISTRY.register("multilabel")
@dataclass
class MultilabelEvaluator(_VectorEvaluator):
    """Report mean average precision and F1 for predictions of sets of labels.

    It takes logits (N, K) and targets (N, K) of 0 and 1. A label counts as predicted if its
    probability is above 0.5. `mean_ap`, `macro_f1`, `micro_f1` and `exact_match` are fractions from
    0 to 1, as in scikit-learn. A label that no sample has is left out of `mean_ap`, and out of
    `macro_f1` too unless it is predicted. `loss` is the mean binary cross-entropy.

    Args:
        names: the names of the K labels. The default is their numbers.
        paths: each sample's file, in the dataset's order, for `predictions.csv`.
        output_dir: the folder for `per_class.csv` and `predictions.csv`. With None, no files are
            written.
        probabilities: whether the model gives probabilities instead of logits.
    """

    best_metric = "mean_ap"

    probabilities: bool = False

    def compute(self, outputs: Tensor, targets: Tensor) -> Metrics:
        logits = outputs.float().numpy()
        true = targets.numpy()
        chosen = logits > 0
        names = self.names_of(true)
        samples = true.sum(0)
        said = chosen.sum(0)
        correct = (true & chosen).sum(0)
        both = samples + said
        f1 = 2 * correct / np.where(both, both, np.nan)
        precision = list(map(_average_precision, logits.T, true.T))
        self.write(
            "per_class.csv",
            ["class", "samples", "predicted", "correct", "average_precision", "f1"],
            zip(names, samples, said, correct, precision, f1, strict=True),
        )
        rows = (
            [joined_labels(names, own), joined_labels(names, row > THRESHOLD), *row]
            for own, row in zip(true, outputs.float().sigmoid().numpy(), strict=True)
        )
        self.write_samples(["labels", "predicted", *names], rows)
        return {
            "mean_ap": np.nanmean(precision) if true.any() else np.nan,
            "macro_f1": np.nanmean(f1) if true.any() else np.nan,
            "micro_f1": 2 * correct.sum() / max(both.sum(), 1),
            "exact_match": (true == chosen).all(1).mean(),
            "loss": np.logaddexp(0, np.where(true, -logits, logits)).mean(dtype=float),
            "num_samples": len(true),
        }

    def select(self, inputs: Any, outputs: Any) -> tuple[Any, ...]:
        scores, targets = super().select(inputs, outputs)
        return scores.double().logit(1e-12) if self.probabilities else scores, targets > THRESHOLD


def joined_labels(names: Sequence[str], chosen: Iterable[object]) -> str:
    """Join the chosen names for one cell, with spaces, or with `|` if any name has a space."""
    mark = "|" if any(" " in name for name in names) else " "
    return mark.join(compress(names, chosen))


def _average_precision(scores: np.ndarray, true: np.ndarray) -> float:
    """The mean precision at each positive sample. Equal scores share one threshold."""
    if not true.any():
        return np.nan
    positives = np.sort(scores[true])
    hits = len(positives) - positives.searchsorted(positives)
    return (hits / (len(scores) - np.sort(scores).searchsorted(positives))).mean()
