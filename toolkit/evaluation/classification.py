"""Scoring a classifier."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.utils import Batch, Metrics, StrPath, UserError, comm
from toolkit.utils.pictures import thumbnail

from .batches import IGNORED, join, predictions_of, targets_of
from .evaluator import EVALUATOR_REGISTRY, Evaluator
from .reports import MISTAKES_SHOWN, write_classification_report, write_csv
from .spool import Spool

MAX_CLASSES_FOR_LOGITS = 1000
# Copying results from a GPU waits for it, so this many batches are copied at once.
PENDING_BATCHES = 256


def _class_counts(labels: np.ndarray, predicted: np.ndarray, size: int) -> np.ndarray:
    """Count for each class the samples that have it, that were given it, and both, as (3, K)."""
    strange = labels[(labels < 0) | (labels >= size)]
    if len(strange):
        raise UserError(
            f"An evaluation sample has the label {strange[0]}, but labels must be from 0 to "
            f"{size - 1}. For samples without labels, use `predict`."
        )
    return np.array(
        [
            np.bincount(values, minlength=size)
            for values in (labels, predicted, labels[labels == predicted])
        ]
    )


def _scores(counts: np.ndarray) -> tuple[Metrics, dict[str, np.ndarray]]:
    """Return the metrics of all ranks' counts, and their columns by class. 0 over 0 is NaN."""
    samples, chosen, correct = np.sum(comm.all_gather(counts), 0)
    with warnings.catch_warnings(action="ignore"):
        recall = correct / samples
        f1 = 2 * correct / (samples + chosen)
        metrics = {
            "accuracy": correct.sum() / samples.sum(),
            "balanced_accuracy": np.nanmean(recall),
            "macro_f1": np.nanmean(f1),
        }
        return metrics, {
            "samples": samples,
            "correct": correct,
            "accuracy": recall,
            "precision": correct / chosen,
            "f1": f1,
        }


@EVALUATOR_REGISTRY.register("classification")
@dataclass(eq=False)
class ClassificationEvaluator(Evaluator):
    """Report accuracy, top-5 accuracy, cross-entropy, balanced accuracy and macro-F1.

    Each rank must process its consecutive part of the dataset, in order. The memory needed does not
    grow with the number of samples.

    Args:
        num_classes: the number of classes, K.
        classes: the names of the classes. The default is their numbers.
        output_dir: the folder for the per-class and per-sample tables and the pictures. With None,
            no files are written.
        mean: the mean of each channel with which the images were normalised, to undo that in the
            pictures.
        std: the standard deviation of each channel, for the same purpose.
        paths: each sample's file, in the dataset's order, for the per-sample table.
        ignore_index: samples with this label are not scored.
    """

    best_metric = "accuracy"

    num_classes: int
    classes: Sequence[str] = ()
    output_dir: StrPath | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    paths: Sequence[str] | None = None
    ignore_index: int = IGNORED

    def __post_init__(self) -> None:
        self.classes = list(self.classes or map(str, range(self.num_classes)))
        self.reset()

    def reset(self) -> None:
        self._counts = np.zeros((3, len(self.classes)), int)
        self._spool = Spool()
        self._pending: list[dict[str, Tensor]] = []
        # These are the sums of the loss, of the labels in the top five, and of all samples.
        self._sums = np.zeros(3)
        # These are the highest confidences of mistakes, in rising order.
        self._worst = np.zeros(MISTAKES_SHOWN)

    def process(self, inputs: Batch, outputs: Any) -> None:
        """Add one batch to the evaluation.

        Args:
            inputs: a pair of images and class indices (N,), or a mapping with the class indices
                under `targets` or `labels`.
            outputs: logits or log-probabilities (N, K), alone or in a container that
                `predictions_of` understands.

        Raises:
            UserError: if the labels or the logits have another shape.
        """
        labels = targets_of(inputs)
        logits = predictions_of(outputs)
        count = len(self.classes)
        if labels.ndim != 1 or logits.shape != (len(labels), count):
            raise UserError(
                f"Classification is scored on N labels and N×{count} logits, one for each class, "
                f"but got labels of shape {tuple(labels.shape)} and outputs of shape "
                f"{tuple(logits.shape)}. The model must take its size from `num_classes`."
            )
        logits = logits.detach().float()
        labels = labels.to(logits.device, torch.long)
        log_p = logits.log_softmax(1)
        batch = {
            "labels": labels.where(labels != self.ignore_index, IGNORED),
            "predicted": logits.argmax(1),
            "confidence": log_p.amax(1).exp(),
            # The labels are only clamped here, because checking them would wait for the GPU.
            "loss": -log_p.gather(1, labels.clamp(0, count - 1)[:, None])[:, 0],
            "in_top5": (logits.topk(min(5, count)).indices == labels[:, None]).any(1),
        }
        self._pending.append(batch)
        if self.output_dir:
            if count <= MAX_CLASSES_FOR_LOGITS:
                batch["logits"] = logits
            self._keep(self._count_pending(), None if isinstance(inputs, Mapping) else inputs[0])
        elif labels.is_cpu or len(self._pending) == PENDING_BATCHES:
            self._count_pending()

    def _count_pending(self) -> dict[str, np.ndarray]:
        columns = {key: column.cpu().numpy() for key, column in join(self._pending).items()}
        self._pending.clear()
        scored = columns["labels"] != IGNORED
        self._counts += _class_counts(
            columns["labels"][scored], columns["predicted"][scored], len(self.classes)
        )
        self._sums += [
            columns["loss"][scored].sum(dtype=float),
            columns["in_top5"][scored].sum(),
            len(scored),
        ]
        return columns

    def _keep(self, columns: dict[str, np.ndarray], images: object) -> None:
        """Keep a batch for the reports, with pictures of the most confident mistakes so far."""
        pictures = {}
        if isinstance(images, Tensor) and images.ndim == 4:
            labels = columns["labels"]
            confidence = columns["confidence"]
            is_wrong = (labels != columns["predicted"]) & (labels != IGNORED)
            rows = np.flatnonzero(is_wrong & (confidence > self._worst[0]))
            pictures = {row: thumbnail(images[row], self.mean, self.std) for row in rows}
            self._worst = np.sort([*self._worst, *confidence[rows]])[-MISTAKES_SHOWN:]
        self._spool.append({**columns, "pictures": pictures})

    def evaluate(self) -> Metrics:
        """Compute the metrics over all ranks' samples, and write the reports to `output_dir`.

        Returns:
            The same dict on every rank. `accuracy`, `top5_accuracy`, `balanced_accuracy` and
            `macro_f1` are fractions from 0 to 1. `top5_accuracy` is left out for five classes or
            fewer. `balanced_accuracy` averages over the classes that occur in the labels, and
            `macro_f1` over those that occur in the labels or the predictions. `loss` is the mean
            cross-entropy in nats, without smoothing or weights, and `num_samples` is the number of
            samples.

        Raises:
            UserError: if there were no samples, or a label is not from 0 to K - 1.
        """
        if self._pending:
            self._count_pending()
        sums = np.sum(comm.all_gather(self._sums), 0)
        if not sums[2]:
            raise UserError("There are no samples to evaluate. Check DATASETS.VAL and TEST.")
        metrics, per_class = _scores(self._counts)
        total = int(per_class["samples"].sum())
        loss, top5, _ = sums / (total or np.nan)
        if len(self.classes) > 5:
            metrics = {"accuracy": metrics["accuracy"], "top5_accuracy": top5} | metrics
        batches = self._spool.joined()
        if self.output_dir and comm.is_main_process():
            folder = Path(self.output_dir)
            rows = zip(self.classes, *per_class.values(), strict=True)
            write_csv(folder / "per_class.csv", ["class", *per_class], rows)
            write_classification_report(folder, self.classes, batches, self.paths)
        metrics["loss"] = loss
        return {name: float(value) for name, value in metrics.items()} | {"num_samples": total}


@EVALUATOR_REGISTRY.register("tokens")
@dataclass
class TokenEvaluator(Evaluator):
    """Report accuracy, balanced accuracy and macro-F1 over the labelled positions of all samples.

    The labels are (N, T), or have more axes. `num_tokens` counts the positions that were scored.

    Args:
        num_classes: the number of classes.
        class_axis: the axis of the outputs that holds the classes. torch's losses have them on
            axis 1, and transformers' models on the last.
        shifted: whether each position predicts the next label, as in a causal language model.
        ignore_index: positions with this label are not scored.
    """

    best_metric = "loss"

    num_classes: int
    class_axis: int = -1
    shifted: bool = False
    ignore_index: int = IGNORED

    def reset(self) -> None:
        self._counts = np.zeros((3, self.num_classes), int)

    def process(self, inputs: Batch, outputs: Any) -> None:
        predicted = predictions_of(outputs).argmax(self.class_axis)
        labels = targets_of(inputs)
        if self.shifted:
            predicted = predicted[:, :-1]
            labels = labels[:, 1:]
        is_scored = labels != self.ignore_index
        self._counts += _class_counts(
            labels[is_scored].numpy(force=True),
            predicted[is_scored].numpy(force=True),
            self.num_classes,
        )

    def evaluate(self) -> Metrics:
        metrics, per_class = _scores(self._counts)
        return metrics | {"num_tokens": int(per_class["samples"].sum())}
