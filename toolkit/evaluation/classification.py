"""Scoring a classifier."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.evaluation.batches import predictions_of, targets_of
from toolkit.evaluation.classification_report import Mistake, Predictions, write_report
from toolkit.evaluation.evaluator import EVALUATOR_REGISTRY, Evaluator
from toolkit.utils import UserError, comm
from toolkit.utils.pictures import thumbnail

MISTAKES_SHOWN = 32
MAX_CLASSES_FOR_LOGITS = 1000


@EVALUATOR_REGISTRY.register(name="classification")
class ClassificationEvaluator(Evaluator):
    """Accuracy, top-5 accuracy, plain cross-entropy, balanced accuracy and macro-F1.

    `process` takes `(images, labels)` and the logits, for which log-probabilities serve too. Each
    rank passes its consecutive part of the dataset, in order. Top-5 accuracy is left out for five
    classes or fewer. Balanced accuracy averages over the classes that have samples, and macro-F1
    over those that have samples or predictions.

    Args:
        classes: the classes' names, by default their numbers.
        output_dir: where to write the per-class and per-sample tables and pictures, if anywhere.
        mean, std: how the images were normalised, to undo that in pictures.
        paths: each sample's file, in the dataset's order.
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
    ) -> None:
        self.classes = list(classes or map(str, range(num_classes)))
        self.output_dir = Path(output_dir) if output_dir else None
        self.mean, self.std, self.paths = mean, std, paths
        self.reset()

    def reset(self) -> None:
        self._batches: list[dict[str, Tensor]] = []
        self._mistakes: list[Mistake] = []
        self._seen = 0

    def process(self, inputs: Any, outputs: Any) -> None:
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
        log_p, predicted = logits.log_softmax(1), logits.argmax(1)
        batch = {
            "labels": labels,
            "predicted": predicted,
            "confidence": log_p.amax(1).exp(),
            # Labels are checked in `evaluate`, where a GPU need not be waited for.
            "loss": -log_p.gather(1, labels.clamp(0, count - 1)[:, None])[:, 0],
            "in_top5": (logits.topk(min(5, count)).indices == labels[:, None]).any(1),
        }
        if self.output_dir:
            if count <= MAX_CLASSES_FOR_LOGITS:
                batch["logits"] = logits.cpu()
            if isinstance(images, Tensor) and images.ndim == 4:
                self._keep_worst(images, batch)
        self._batches.append(batch)
        self._seen += len(labels)

    def _keep_worst(self, images: Tensor, batch: dict[str, Tensor]) -> None:
        """Keep small pictures of the most confident mistakes so far."""
        wrong = (batch["predicted"] != batch["labels"]).nonzero()[:, 0]
        full = len(self._mistakes) == MISTAKES_SHOWN
        bar = self._mistakes[-1].confidence if full else 0.0
        for row, confidence in zip(
            wrong.tolist(), batch["confidence"][wrong].tolist(), strict=True
        ):
            if confidence > bar:
                picture = thumbnail(images[row], self.mean, self.std)
                self._mistakes.append(Mistake(self._seen + row, confidence, picture))
        self._mistakes = _most_confident(self._mistakes)

    def evaluate(self) -> dict[str, float]:
        """The metrics over all ranks' samples, on every rank."""
        parts = comm.all_gather((_joined(self._batches), self._mistakes, self._seen))
        if not sum(seen for _, _, seen in parts):
            raise UserError("There are no samples to evaluate. Check DATASETS.VAL and TEST.")
        columns = _joined([part for part, _, _ in parts if part])
        self._check_labels(columns["labels"])
        predictions = Predictions(self.classes, **{key: c.numpy() for key, c in columns.items()})
        if self.output_dir and comm.is_main_process():
            mistakes, start = [], 0
            for _, found, seen in parts:
                mistakes += [mistake._replace(sample=start + mistake.sample) for mistake in found]
                start += seen
            write_report(self.output_dir, predictions, _most_confident(mistakes), self.paths)
        return predictions.metrics()

    def _check_labels(self, labels: Tensor) -> None:
        if strange := labels[(labels < 0) | (labels >= len(self.classes))][:1].tolist():
            raise UserError(
                f"An evaluation sample has the label {strange[0]}, but labels must be from 0 to "
                f"{len(self.classes) - 1}. For images without labels, use `toolkit predict`."
            )


def _joined(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return (
        {key: torch.cat([part[key] for part in parts]).cpu() for key in parts[0]} if parts else {}
    )


def _most_confident(mistakes: list[Mistake]) -> list[Mistake]:
    return sorted(mistakes, key=lambda mistake: -mistake.confidence)[:MISTAKES_SHOWN]
