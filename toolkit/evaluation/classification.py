"""Scoring a classifier."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.evaluation.batches import predictions_of, targets_of
from toolkit.evaluation.class_counts import IGNORED, ClassCounts
from toolkit.evaluation.classification_report import Mistake, sample_record, write_report
from toolkit.evaluation.evaluator import EVALUATOR_REGISTRY, Evaluator
from toolkit.evaluation.spool import Spool
from toolkit.utils import UserError, comm
from toolkit.utils.pictures import thumbnail

MISTAKES_SHOWN = 32
MAX_CLASSES_FOR_LOGITS = 1000
# The results of up to this many samples stay on the device before they are copied and counted.
BLOCK_SAMPLES = 65_536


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
        count = len(self.classes)
        self._counts, self._spool = ClassCounts(count), Spool()
        self._record = sample_record(count if count <= MAX_CLASSES_FOR_LOGITS else 0)
        self._block: dict[str, Tensor] = {}
        self._in_block = 0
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
            # `evaluate` checks them.
            "loss": -log_p.gather(1, labels.clamp(0, count - 1)[:, None])[:, 0],
            "in_top5": (logits.topk(min(5, count)).indices == labels[:, None]).any(1),
        }
        if self.output_dir:
            self._keep_for_report(batch | {"logits": logits})
            if isinstance(images, Tensor) and images.ndim == 4:
                self._keep_worst(images, batch)
        del batch["confidence"]
        self._add_to_block(batch)
        self._seen += len(labels)

    def _add_to_block(self, batch: dict[str, Tensor]) -> None:
        size = len(batch["labels"])
        if not self._block or self._in_block + size > len(self._block["labels"]):
            if self._block:
                self._counts.add(self._block_columns())
            rows = max(BLOCK_SAMPLES, size)
            self._block = {key: column.new_empty(rows) for key, column in batch.items()}
            self._in_block = 0
        for key, column in batch.items():
            self._block[key][self._in_block : self._in_block + size] = column
        self._in_block += size

    def _block_columns(self) -> dict[str, np.ndarray]:
        return {key: column[: self._in_block].cpu().numpy() for key, column in self._block.items()}

    def _keep_for_report(self, batch: dict[str, Tensor]) -> None:
        records = np.empty(len(batch["labels"]), self._record)
        for key in self._record.names or ():
            records[key] = batch[key].cpu().numpy()
        self._spool.write(records.tobytes())

    def _keep_worst(self, images: Tensor, batch: dict[str, Tensor]) -> None:
        """Keep small pictures of the most confident mistakes so far."""
        labels = batch["labels"]
        wrong = ((batch["predicted"] != labels) & (labels != IGNORED)).nonzero()[:, 0]
        full = len(self._mistakes) == MISTAKES_SHOWN
        bar = self._mistakes[-1].confidence if full else 0.0
        for row, confidence in zip(
            wrong.tolist(), batch["confidence"][wrong].tolist(), strict=True
        ):
            if confidence > bar:
                picture = thumbnail(images[row], self.mean, self.std)
                label, predicted = (int(batch[key][row]) for key in ("labels", "predicted"))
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
        own = self._counts, self._block_columns(), self._spool.head(), self._mistakes, self._seen
        counted, blocks, heads, found, seen = zip(*comm.all_gather(own), strict=True)
        if not sum(seen):
            raise UserError("There are no samples to evaluate. Check DATASETS.VAL and TEST.")
        counts, filled = ClassCounts(len(self.classes)), [block for block in blocks if block]
        counts.add({key: np.concatenate([block[key] for block in filled]) for key in filled[0]})
        for each in counted:
            counts.merge(each)
        metrics = counts.metrics()
        samples = self._spool.joined(heads)
        if self.output_dir and comm.is_main_process():
            mistakes = [
                mistake._replace(sample=sum(seen[:rank]) + mistake.sample)
                for rank, own_mistakes in enumerate(found)
                for mistake in own_mistakes
            ]
            worst = _most_confident(mistakes)
            write_report(
                self.output_dir, self.classes, counts, samples, self._record, worst, self.paths
            )
        return metrics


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
        self._counts.count(labels[is_scored].cpu().numpy(), predicted[is_scored].cpu().numpy())

    def evaluate(self) -> dict[str, float]:
        counts, *others = comm.all_gather(self._counts)
        for other in others:
            counts.merge(other)
        metrics = counts.metrics()
        kept = ("accuracy", "balanced_accuracy", "macro_f1")
        return {name: metrics[name] for name in kept} | {"num_tokens": metrics["num_samples"]}


def _most_confident(mistakes: list[Mistake]) -> list[Mistake]:
    return sorted(mistakes, key=lambda mistake: -mistake.confidence)[:MISTAKES_SHOWN]
