"""A classifier's results as counts for each class, and the metrics that follow from them."""

from collections.abc import Mapping

import numpy as np

from toolkit.utils import UserError

IGNORED = -100  # The label of a sample that is not scored, as in torch's losses.


class ClassCounts:
    """Counts of a classifier's results. The memory needed does not grow with the samples.

    Attributes:
        samples: for each class, the number of samples with that label.
        chosen: for each class, the number of samples for which it was predicted.
        correct: for each class, the number of its samples that were predicted correctly.
        strange_label: a label outside the range of the classes, if one occurred.
    """

    def __init__(self, num_classes: int) -> None:
        self.samples, self.chosen, self.correct = np.zeros((3, num_classes), dtype=np.int64)
        self.in_top5, self.loss_sum = 0, 0.0
        self.strange_label: int | None = None

    def add(self, columns: Mapping[str, np.ndarray]) -> None:
        """Count samples, given as `labels`, `predicted`, `loss` and `in_top5`."""
        is_scored = columns["labels"] != IGNORED
        self.count(columns["labels"][is_scored], columns["predicted"][is_scored])
        self.in_top5 += int(columns["in_top5"].sum())
        self.loss_sum += float(columns["loss"][is_scored].sum(dtype=np.float64))

    def count(self, labels: np.ndarray, predicted: np.ndarray) -> None:
        size = len(self.samples)
        strange = labels[(labels < 0) | (labels >= size)]
        if len(strange):
            self.strange_label = int(strange[0])
            return
        self.samples += np.bincount(labels, minlength=size)
        self.chosen += np.bincount(predicted, minlength=size)
        self.correct += np.bincount(labels[labels == predicted], minlength=size)

    def merge(self, other: "ClassCounts") -> None:
        self.samples += other.samples
        self.chosen += other.chosen
        self.correct += other.correct
        self.in_top5 += other.in_top5
        self.loss_sum += other.loss_sum
        if other.strange_label is not None:
            self.strange_label = other.strange_label

    def per_class(self) -> dict[str, np.ndarray]:
        """Counts and ratios for each class. A ratio whose denominator is 0 is NaN."""
        with np.errstate(invalid="ignore"):
            return {
                "samples": self.samples,
                "correct": self.correct,
                "accuracy": self.correct / self.samples,
                "precision": self.correct / self.chosen,
                "f1": 2 * self.correct / (self.samples + self.chosen),
            }

    def metrics(self) -> dict[str, float]:
        if self.strange_label is not None:
            raise UserError(
                f"An evaluation sample has the label {self.strange_label}, but labels must be from "
                f"0 to {len(self.samples) - 1}. For samples without labels, use `predict`."
            )
        per_class, total = self.per_class(), int(self.samples.sum())
        if not total:
            names = "accuracy", "balanced_accuracy", "macro_f1", "loss"
            return dict.fromkeys(names, np.nan) | {"num_samples": 0}
        return {
            "accuracy": int(self.correct.sum()) / total,
            **({"top5_accuracy": self.in_top5 / total} if len(self.samples) > 5 else {}),
            "balanced_accuracy": float(np.nanmean(per_class["accuracy"])),
            "macro_f1": float(np.nanmean(per_class["f1"])),
            "loss": self.loss_sum / total,
            "num_samples": total,
        }
