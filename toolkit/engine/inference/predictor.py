"""Predicting from images with nothing but a checkpoint."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from toolkit.tasks.predicting import (
    cannot_predict,
    is_image_classifier,
    output_names,
    predict_batch,
)
from toolkit.utils import StrPath, UserError

from .loading import load_task


@dataclass(frozen=True, eq=False)
class Prediction:
    """A classifier's result for one image.

    Attributes:
        label: the name of the most likely class.
        probability: that class's probability, from 0 to 1.
        probabilities: the probability of each class, with shape (K,), on the CPU.
        classes: the names of all K classes, in the order of `probabilities`.
    """

    label: str
    probability: float
    probabilities: Tensor = field(repr=False)
    classes: Sequence[str] = field(repr=False)

    def top(self, k: int = 5) -> list[tuple[str, float]]:
        """Return the `k` most likely classes as `(name, probability)`, most likely first."""
        order = self.probabilities.argsort(descending=True, stable=True)
        return [(self.classes[index], self.probabilities[index].item()) for index in order[:k]]


class DefaultPredictor:
    """Predicts from images, given only a checkpoint.

    Images are preprocessed as in the run's evaluation, and the averaged weights are used if the run
    kept any.

        predictor = DefaultPredictor("output/mine")
        predictor("cat.jpg").label

    An image is a path, a PIL image, an H×W×C array in RGB order, or a C×H×W tensor. Arrays and
    tensors hold uint8 values, or floats from 0 to 1. For a model that was trained on images of more
    than 8 bits, they hold the values as stored in the files.

    A classifier's result is a `Prediction`, with `label`, `probability`, `probabilities` and
    `top(k)`. Any task counts as a classifier if it has `preprocess(image)`, a `predict(batch)` that
    returns probabilities, and `classes` in its `info`. For `regression` and `multilabel`, the
    result is a dict from each target's name to its value or probability.

    Args:
        checkpoint: a run's folder, or the path or URL of a checkpoint that a run wrote.
        plugins: the files or modules that define the checkpoint's own components, if any.
        overrides: changes to the stored config, such as `["MODEL.DEVICE", "cpu"]`.
        batch_size: the number of images that go through the model at once.

    Attributes:
        task: the task, as `load_task` returns it.
        classes: the names of the classes or targets, in the order of the model's outputs.

    Raises:
        UserError: if `load_task` refuses the checkpoint, the task is none of those above, or
            `batch_size` is less than 1.
    """

    def __init__(
        self,
        checkpoint: StrPath,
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
        self.classes = output_names(self.task)

    def __call__(self, images: Any) -> Any:
        """Predict for one image or for several.

        Args:
            images: one image, a list or tuple of images, or an N×C×H×W batch.

        Returns:
            The result for one image, or a list of results for several.

        Raises:
            UserError: if an image is unreadable, or has other bands or another depth than the
                training images.
        """
        if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
            return list(self.stream(images))
        return next(self.stream([images]))

    @torch.no_grad()
    def stream(self, images: Iterable[object]) -> Iterator[Any]:
        """Yield the result for each of `images` in order, with only one batch in memory at a time.

        Raises:
            UserError: if an image is unreadable, or has other bands or another depth than the
                training images.
        """
        inputs = map(self.preprocess, images)
        while batch := list(islice(inputs, self.batch_size)):
            for row in predict_batch(self.task, torch.stack(batch)):
                if hasattr(self.task, "interpret"):
                    yield self.task.interpret(row)
                else:
                    label = self.classes[int(row.argmax())]
                    yield Prediction(label, float(row.max()), row, self.classes)

    def preprocess(self, image: object) -> Tensor:
        """Return one image as the model takes it: resized and normalised, with shape C×H×W."""
        return self.task.preprocess(image)
