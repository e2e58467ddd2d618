"""Evaluators for a vector of targets per sample: numbers, or a 0 or 1 for each label."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.utils import comm, csv_row
from toolkit.utils.file_io import atomic_write

from .evaluator import EVALUATOR_REGISTRY, GatheringEvaluator

#: A label is predicted if its probability is above this.
THRESHOLD = 0.5


class _VectorEvaluator(GatheringEvaluator):
    def __init__(
        self,
        names: Sequence[str] | None = None,
        paths: Sequence[str] | None = None,
        output_dir: Path | None = None,
    ) -> None:
        self.names, self.paths, self.output_dir = names, paths, output_dir

    def names_of(self, targets: np.ndarray) -> list[str]:
        return list(self.names or map(str, range(targets.shape[1])))

    def write(self, name: str, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """Write a CSV report. Only the final evaluation has an `output_dir` to write it to."""
        if self.output_dir is not None and comm.is_main_process():
            with atomic_write(self.output_dir / name) as file:
                file.write(csv_row(columns).encode())
                file.writelines(csv_row(row).encode(errors="backslashreplace") for row in rows)

    def write_samples(self, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        paths = self.paths
        numbered = ([i, paths[i] if paths else "", *row] for i, row in enumerate(rows))
        self.write("predictions.csv", ["index", "path", *columns], numbered)


@EVALUATOR_REGISTRY.register(name="numbers")
class NumbersEvaluator(_VectorEvaluator):
    """Report `mae`, `rmse` and `r2` for predictions of one or several numbers.

    Predictions and targets have shape (N, K). `mae` and `rmse` are in the targets' units. Each
    metric is the mean over the K columns; with several columns, it is also reported for each, as in
    `mae_<name>`. The best weights are chosen by `mae` for one column, and by `r2` for several.

    Args:
        names: the names of the K columns. The default is their numbers.
        paths: each sample's file, in the dataset's order, for `predictions.csv`.
        output_dir: the folder for `predictions.csv`. With None, no file is written.
    """

    def compute(self, *columns: Any) -> dict[str, float]:
        predicted, true = (each.double().numpy().reshape(len(each), -1) for each in columns)
        names, squared = self.names_of(true), np.square(predicted - true).mean(0)
        variance = true.var(0)
        # As in scikit-learn, r2 for a constant target is 1 if it is predicted exactly, and else 0.
        unexplained = np.divide(squared, variance, out=np.sign(squared), where=variance > 0)
        each = {
            "mae": np.abs(predicted - true).mean(0),
            "rmse": np.sqrt(squared),
            "r2": 1 - unexplained,
        }
        metrics = {metric: float(values.mean()) for metric, values in each.items()}
        # The columns may be in different units, and only r2 gives them equal weight.
        self.best_metric = "r2" if len(names) > 1 else "mae"
        if len(names) > 1:
            for metric, values in each.items():
                metrics |= {f"{metric}_{n}": float(v) for n, v in zip(names, values, strict=True)}
        self.lower_is_better = tuple(name for name in metrics if not name.startswith("r2"))
        self.higher_is_better = tuple(name for name in metrics if name.startswith("r2"))
        self.write_samples(
            [f"{kind}{name}" for kind in ("", "predicted_") for name in names],
            (np.float32(row) for row in np.hstack([true, predicted])),  # type: ignore[misc]
        )
        return metrics | {"num_samples": len(true)}


@EVALUATOR_REGISTRY.register(name="multilabel")
class MultilabelEvaluator(_VectorEvaluator):
    """Report mean average precision and F1 for predictions of sets of labels.

    It takes logits (N, K) and targets (N, K) of 0 and 1. A label counts as predicted if its
    probability is above 0.5. `mean_ap`, `macro_f1`, `micro_f1` and `exact_match` are fractions from
    0 to 1, computed as scikit-learn does by default. `loss` is the mean binary cross-entropy.

    Args:
        names: the names of the K labels. The default is their numbers.
        paths: each sample's file, in the dataset's order, for `predictions.csv`.
        output_dir: the folder for `per_class.csv` and `predictions.csv`. With None, no files are
            written.
    """

    best_metric = "mean_ap"
    higher_is_better = ("mean_ap", "macro_f1", "micro_f1", "exact_match")

    def compute(self, *columns: Any) -> dict[str, float]:
        logits, true = columns[0].float().numpy(), columns[1].numpy() > 0.5
        chosen, names = logits > 0, self.names_of(true)
        samples, said, correct = true.sum(0), chosen.sum(0), (true & chosen).sum(0)
        f1 = 2 * correct / np.maximum(samples + said, 1)
        precision = np.array(
            [_average_precision(*pair) for pair in zip(logits.T, true.T, strict=True)]
        )
        self.write(
            "per_class.csv",
            ["class", "samples", "predicted", "correct", "average_precision", "f1"],
            zip(names, samples, said, correct, precision, f1, strict=True),
        )
        self.write_samples(
            ["labels", "predicted", *names],
            (
                [joined_labels(names, own), joined_labels(names, row > THRESHOLD), *row]
                for own, row in zip(true, columns[0].float().sigmoid().numpy(), strict=True)
            ),
        )
        return {
            "mean_ap": float(precision.mean()),
            "macro_f1": float(f1.mean()),
            "micro_f1": float(2 * correct.sum() / max(samples.sum() + said.sum(), 1)),
            "exact_match": float((true == chosen).all(1).mean()),
            "loss": float(np.logaddexp(0, np.where(true, -logits, logits)).mean(dtype=np.float64)),
            "num_samples": len(true),
        }

    def select(self, inputs: Any, outputs: Any) -> tuple[Any, ...]:
        return outputs, super().select(inputs, outputs)[1] > 0.5


def joined_labels(names: Sequence[str], chosen: Iterable[Any]) -> str:
    """Join the chosen names for one cell, with spaces, or with `|` if any name has a space."""
    mark = "|" if any(" " in name for name in names) else " "
    return mark.join(name for name, is_chosen in zip(names, chosen, strict=True) if is_chosen)


def _average_precision(scores: np.ndarray, true: np.ndarray) -> float:
    """The mean precision at each positive sample. Equal scores share one threshold."""
    if not true.any():
        return 0.0
    order = np.argsort(-scores, kind="stable")
    last_of_ties = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    hits = np.cumsum(true[order])[last_of_ties]
    return float((np.diff(hits, prepend=0) * hits / (last_of_ties + 1)).sum() / true.sum())
