"""Scoring a classifier."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.evaluation.batches import predictions_of, targets_of
from toolkit.evaluation.class_counts import ClassCounts
from toolkit.evaluation.classification_report import Mistake, sample_record, write_report
from toolkit.evaluation.evaluator import EVALUATOR_REGISTRY, Evaluator
from toolkit.evaluation.spool import Spool
from toolkit.utils import UserError, comm
from toolkit.utils.pictures import thumbnail

MISTAKES_SHOWN = 32
MAX_CLASSES_FOR_LOGITS = 1000
BLOCK_SAMPLES = 65_536  # whose results wait on the device before they are counted


@EVALUATOR_REGISTRY.register(name="classification")
class ClassificationEvaluator(Evaluator):
    """Accuracy, top-5 accuracy, plain cross-entropy, balanced accuracy and macro-F1.

    `process` takes `(images, labels)` and the logits, for which log-probabilities serve too. Each
    rank passes its consecutive part of the dataset, in order. Top-5 accuracy is left out for five
    classes or fewer. Balanced accuracy averages over the classes that have samples, and macro-F1
    over those that have samples or predictions. Memory does not grow with the samples.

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
        count = len(self.classes)
        self._counts, self._spool = ClassCounts(count), Spool()
        self._record = sample_record(count if count <= MAX_CLASSES_FOR_LOGITS else 0)
        self._block: dict[str, Tensor] = {}
        self._in_block = 0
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
        wrong = (batch["predicted"] != batch["labels"]).nonzero()[:, 0]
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
        """The metrics over all ranks' samples, on every rank."""
        own = self._counts, self._block_columns(), self._spool.head(), self._mistakes, self._seen
        counted, blocks, heads, found, seen = zip(*comm.all_gather(own), strict=True)
        if not sum(seen):
            raise UserError("There are no samples to evaluate. Check DATASETS.VAL and TEST.")
        counts, filled = ClassCounts(len(self.classes)), [block for block in blocks if block]
        counts.add({key: np.concatenate([block[key] for block in filled]) for key in filled[0]})
        for each in counted:
            counts.merge(each)
        if counts.strange_label is not None:
            raise UserError(
                f"An evaluation sample has the label {counts.strange_label}, but labels must be "
                f"from 0 to {len(self.classes) - 1}. For images without labels, use `toolkit "
                "predict`."
            )
        samples = self._spool.joined(heads)
        if self.output_dir and comm.is_main_process():
            mistakes = [
                mistake._replace(sample=sum(seen[:rank]) + mistake.sample)
                for rank, own_mistakes in enumerate(found)
                for mistake in own_mistakes
            ]
            report = self.classes, counts, samples, self._record, _most_confident(mistakes)
            write_report(self.output_dir, *report, self.paths)
        return counts.metrics()


def _most_confident(mistakes: list[Mistake]) -> list[Mistake]:
    return sorted(mistakes, key=lambda mistake: -mistake.confidence)[:MISTAKES_SHOWN]
