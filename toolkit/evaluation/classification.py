"""Scoring a classifier."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.utils import UserError, comm
from toolkit.utils.pictures import thumbnail

from .batches import IGNORED, join, predictions_of, targets_of
from .evaluator import EVALUATOR_REGISTRY, Evaluator
from .reports import Mistake, write_classification_report
from .spool import Spool

MISTAKES_SHOWN = 32
MAX_CLASSES_FOR_LOGITS = 1000
# Copying results from a GPU waits for it, so this many batches are copied at once.
PENDING_BATCHES = 256


class ClassCounts:
    """Counts of a classifier's results. The memory needed does not grow with the samples.

    Attributes:
        table: for each class, the number of samples with that label, the number for which it was
            predicted, and the number for which both hold. Its shape is (3, K).
    """

    def __init__(self, num_classes: int) -> None:
        self.table = np.zeros((3, num_classes), dtype=np.int64)

    def add(self, labels: np.ndarray, predicted: np.ndarray) -> None:
        size = self.table.shape[1]
        strange = labels[(labels < 0) | (labels >= size)]
        if len(strange):
            raise UserError(
                f"An evaluation sample has the label {strange[0]}, but labels must be from 0 to "
                f"{size - 1}. For samples without labels, use `predict`."
            )
        for row, values in enumerate([labels, predicted, labels[labels == predicted]]):
            self.table[row] += np.bincount(values, minlength=size)

    def gather(self) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        """Return all ranks' metrics, and their columns by class. A ratio of 0 to 0 is NaN."""
        samples, chosen, correct = np.sum(comm.all_gather(self.table), 0)
        with np.errstate(invalid="ignore"), warnings.catch_warnings(action="ignore"):
            per_class = {
                "samples": samples,
                "correct": correct,
                "accuracy": correct / samples,
                "precision": correct / chosen,
                "f1": 2 * correct / (samples + chosen),
            }
            metrics = {
                "accuracy": float(correct.sum() / samples.sum()),
                "balanced_accuracy": float(np.nanmean(per_class["accuracy"])),
                "macro_f1": float(np.nanmean(per_class["f1"])),
            }
        return metrics, per_class


@EVALUATOR_REGISTRY.register(name="classification")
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

    def __init__(
        self,
        num_classes: int,
        classes: Sequence[str] | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        paths: Sequence[str] | None = None,
        ignore_index: int = IGNORED,
    ) -> None:
        self.classes = list(classes or map(str, range(num_classes)))
        self.output_dir = Path(output_dir) if output_dir else None
        self.mean, self.std, self.paths = mean, std, paths
        self.ignore_index = ignore_index
        self.reset()

    def reset(self) -> None:
        self._counts, self._spool = ClassCounts(len(self.classes)), Spool()
        self._pending: list[dict[str, Tensor]] = []
        self._sums = np.zeros(2)  # of the loss, and of the samples whose label is in the top five
        self._mistakes: list[Mistake] = []
        self._seen = 0

    def process(self, inputs: Any, outputs: Any) -> None:
        """Add one batch to the evaluation.

        Args:
            inputs: a pair of images and class indices (N,), or a mapping with the class indices
                under `targets` or `labels`.
            outputs: logits or log-probabilities (N, K), alone or in a container that
                `predictions_of` understands.

        Raises:
            UserError: if the labels or the logits have another shape.
        """
        images = None if isinstance(inputs, Mapping) else inputs[0]
        labels, outputs = targets_of(inputs), predictions_of(outputs)
        count = len(self.classes)
        if labels.ndim != 1 or outputs.shape != (len(labels), count):
            raise UserError(
                f"Classification is scored on N labels and N×{count} logits, one for each class, "
                f"but got labels of shape {tuple(labels.shape)} and outputs of shape "
                f"{tuple(outputs.shape)}. The model must take its size from `num_classes`."
            )
        logits, labels = outputs.detach().float(), labels.to(outputs.device, torch.long)
        labels = labels.where(labels != self.ignore_index, IGNORED)
        log_p, predicted = logits.log_softmax(1), logits.argmax(1)
        batch = {
            "labels": labels,
            "predicted": predicted,
            "confidence": log_p.amax(1).exp(),
            # The labels are only clamped here, because checking them would wait for the GPU.
            "loss": -log_p.gather(1, labels.clamp(0, count - 1)[:, None])[:, 0],
            "in_top5": (logits.topk(min(5, count)).indices == labels[:, None]).any(1),
        }
        if self.output_dir and count <= MAX_CLASSES_FOR_LOGITS:
            batch["logits"] = logits
        if self.output_dir and isinstance(images, Tensor) and images.ndim == 4:
            self._keep_worst(images, batch)
        self._pending.append(batch)
        if self.output_dir or labels.is_cpu or len(self._pending) == PENDING_BATCHES:
            self._count_pending()
        self._seen += len(labels)

    def _count_pending(self) -> None:
        columns = {key: column.cpu().numpy() for key, column in join(self._pending).items()}
        self._pending = []
        is_scored = columns["labels"] != IGNORED
        self._counts.add(columns["labels"][is_scored], columns["predicted"][is_scored])
        self._sums += [columns[key][is_scored].sum(dtype=float) for key in ("loss", "in_top5")]
        if self.output_dir:
            self._spool.append(columns)

    def _keep_worst(self, images: Tensor, batch: dict[str, Tensor]) -> None:
        """Keep small pictures of the most confident mistakes so far."""
        bar = self._mistakes[-1].confidence if len(self._mistakes) == MISTAKES_SHOWN else 0.0
        columns = [batch[key].tolist() for key in ("labels", "predicted", "confidence")]
        for row, (label, predicted, confidence) in enumerate(zip(*columns, strict=True)):
            if label not in (predicted, IGNORED) and confidence > bar:
                picture = thumbnail(images[row], self.mean, self.std)
                mistake = Mistake(self._seen + row, label, predicted, confidence, picture)
                self._mistakes.append(mistake)
        self._mistakes = _most_confident(self._mistakes)

    def evaluate(self) -> dict[str, float]:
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
        own = self._sums, self._mistakes, self._seen
        sums, found, seen = zip(*comm.all_gather(own), strict=True)
        if not sum(seen):
            raise UserError("There are no samples to evaluate. Check DATASETS.VAL and TEST.")
        metrics, per_class = self._counts.gather()
        total = int(per_class["samples"].sum())
        loss, top5 = (np.sum(sums, 0) / (total or np.nan)).tolist()
        if len(self.classes) > 5:
            metrics = {"accuracy": metrics["accuracy"], "top5_accuracy": top5} | metrics
        batches = self._spool.joined()
        if self.output_dir and comm.is_main_process():
            mistakes = [
                mistake._replace(sample=sum(seen[:rank]) + mistake.sample)
                for rank, own_mistakes in enumerate(found)
                for mistake in own_mistakes
            ]
            worst = _most_confident(mistakes)
            write_classification_report(
                self.output_dir, self.classes, per_class, batches, worst, self.paths
            )
        return metrics | {"loss": loss, "num_samples": total}


@EVALUATOR_REGISTRY.register(name="tokens")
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

    def __init__(
        self,
        num_classes: int,
        class_axis: int = -1,
        shifted: bool = False,
        ignore_index: int = IGNORED,
    ) -> None:
        self.num_classes, self.ignore_index = num_classes, ignore_index
        self.class_axis, self.shifted = class_axis, shifted

    def reset(self) -> None:
        self._counts = ClassCounts(self.num_classes)

    def process(self, inputs: Any, outputs: Any) -> None:
        predicted, labels = predictions_of(outputs).argmax(self.class_axis), targets_of(inputs)
        if self.shifted:
            predicted, labels = predicted[:, :-1], labels[:, 1:]
        is_scored = labels != self.ignore_index
        self._counts.add(labels[is_scored].cpu().numpy(), predicted[is_scored].cpu().numpy())

    def evaluate(self) -> dict[str, float]:
        metrics, per_class = self._counts.gather()
        return metrics | {"num_tokens": int(per_class["samples"].sum())}


def _most_confident(mistakes: list[Mistake]) -> list[Mistake]:
    return sorted(mistakes, key=lambda mistake: -mistake.confidence)[:MISTAKES_SHOWN]
