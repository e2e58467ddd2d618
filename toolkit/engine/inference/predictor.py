"""Predicting from images with nothing but a checkpoint."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from toolkit.tasks.predicting import cannot_predict, is_image_classifier, predict_batch
from toolkit.utils import UserError

from .loading import load_task


@dataclass(frozen=True, eq=False)
class Prediction:
    """What the model made of one image.

    Attributes:
        label: the likeliest class.
        probability: that class's probability.
        probabilities: one for each of `classes`, on the CPU.
    """

    label: str
    probability: float
    probabilities: Tensor = field(repr=False)
    classes: Sequence[str] = field(repr=False)

    def top(self, k: int = 5) -> list[tuple[str, float]]:
        """The `k` likeliest classes with their probabilities, likeliest first."""
        values, indices = self.probabilities.sort(descending=True, stable=True)
        names = [self.classes[index] for index in indices[:k].tolist()]
        return list(zip(names, values[:k].tolist(), strict=True))


class DefaultPredictor:
    """Classifies images as the run's evaluation did, with its averaged weights if it kept any.

    An image is a path, a PIL image, an H×W×C array in RGB order, or a C×H×W tensor. Arrays and
    tensors hold uint8 or floats from 0 to 1, or for a model of deeper images the stored values.

    A classifier's result is a `Prediction`. Any task serves as one that has `preprocess(image)`,
    `predict(batch)` giving probabilities, and `classes` in its `info`. With `regression` or
    `multilabel`, the result is a dict of each name's number or probability.

    Args:
        plugins: the files or modules that define the checkpoint's own components, if any.
        overrides: config overrides, such as `["MODEL.DEVICE", "cpu"]`.
        batch_size: how many images of a list go through the model at once.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        plugins: Sequence[str] = (),
        overrides: Sequence[str] = (),
        batch_size: int = 32,
    ) -> None:
        if batch_size < 1:
            raise UserError(f"batch_size must be at least 1, not {batch_size}.")
        self.batch_size = batch_size
        self.task: Any = load_task(checkpoint, plugins, overrides)
        if not (is_image_classifier(self.task) or hasattr(self.task, "interpret")):
            raise cannot_predict(self.task)
        self.classes: list[str] = list(self.task.info.get("classes") or self.task.info["targets"])
        tensors = itertools.chain(self.task.parameters(), self.task.buffers())
        self.device = next(tensors, torch.empty(0)).device

    def __call__(self, images: Any) -> Any:
        """The `Prediction` for one image, or a list of them for a list or an N×C×H×W batch."""
        if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
            return list(self.stream(images))
        return next(self.stream([images]))

    def stream(self, images: Iterable[Any]) -> Iterator[Any]:
        """Predictions in order, with only one batch in memory at a time."""
        inputs = map(self.preprocess, images)
        while batch := list(itertools.islice(inputs, self.batch_size)):
            yield from self.classify(batch)

    def preprocess(self, image: Any) -> Tensor:
        """`image` as the model takes it."""
        return self.task.preprocess(image)

    @torch.no_grad()
    def classify(self, inputs: Sequence[Tensor]) -> list[Any]:
        """Predictions for one batch of results of `preprocess`."""
        outputs = predict_batch(self.task, inputs, len(self.classes))
        if hasattr(self.task, "interpret"):
            return [self.task.interpret(row) for row in outputs]
        return [
            Prediction(self.classes[int(row.argmax())], float(row.max()), row, self.classes)
            for row in outputs
        ]
