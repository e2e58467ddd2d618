"""Predictions for image files, from any task that has `preprocess(image)` and `predict(batch)`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from toolkit.data import named_images
from toolkit.utils import PredictionRequest, UserError
from toolkit.utils.device import device_of

_DEFAULT_TOP = 3
_WIDEST = 60


def cannot_predict(task: Any) -> UserError:
    return UserError(
        f"This checkpoint's task, {task.cfg.TASK.NAME}, does not give a class to an image, and "
        "has no write_predictions(). Use its project's own commands, or "
        "toolkit.engine.load_task from Python."
    )


def is_image_classifier(task: Any) -> bool:
    return (
        hasattr(task, "preprocess") and hasattr(task, "predict") and bool(task.info.get("classes"))
    )


def output_names(task: Any) -> list[str]:
    return list(task.info.get("classes") or task.info["targets"])


def predict_batch(task: Any, images: Tensor) -> Tensor:
    """Return a value for each of the task's classes or targets, as (N, K) on the CPU."""
    outputs: Tensor = task.predict(images.to(device_of(task)))
    if getattr(outputs, "shape", None) != (len(images), len(output_names(task))):
        raise cannot_predict(task)
    return outputs.float().cpu()


def predict_files(
    task: Any,
    request: PredictionRequest,
    *flags: str,
    predict: Callable[[Any, Tensor], Tensor] = predict_batch,
) -> Iterator[tuple[str, Tensor]]:
    """Yield the path of each image in `request`, with its row of `predict(task, images)`.

    `flags` are those of the command that the task understands. For output to the terminal, the
    paths are padded to the same width.
    """
    request.refuse_all_but(*flags)
    files = [path for path, _ in named_images(request.inputs)]
    column = 0 if request.output else min(max(map(len, files)), _WIDEST)
    for batch in request.batches(files, task.preprocess):
        paths, images = zip(*batch, strict=True)
        for path, row in zip(paths, predict(task, torch.stack(images)), strict=True):
            yield path.ljust(column), row


def write_classes(task: Any, request: PredictionRequest) -> None:
    """Write the likeliest classes of each image."""
    if not is_image_classifier(task):
        raise cannot_predict(task)
    rows = (([path], row) for path, row in predict_files(task, request, "top"))
    write_top_classes(request, ["path"], rows, task.info["classes"])


def write_top_classes(
    request: PredictionRequest,
    columns: Sequence[str],
    rows: Iterable[tuple[Sequence[Any], Tensor]],
    classes: Sequence[str],
) -> None:
    """Write each input's likeliest classes and their probabilities: `request.top`, or three.

    Args:
        request: the request of `toolkit predict`.
        columns: the names of the columns that identify an input, such as `path`.
        rows: for each input, the cells of those columns and the probabilities (K,).
        classes: the names of the K classes.
    """
    top = min(request.top or _DEFAULT_TOP, len(classes))
    first = len(columns)

    def likeliest(probabilities: Tensor) -> Iterator[str | float]:
        for index in probabilities.argsort(descending=True, stable=True)[:top].tolist():
            yield from (classes[index], probabilities[index].item())

    def describe(row: Sequence[object]) -> str:
        ranked = ", ".join(map("{} {:.1%}".format, row[first::2], row[first + 1 :: 2]))
        return "  ".join([*map(_shown, columns, row), ranked])

    ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
    header = [*columns, *(name + rank for rank in ranks for name in ("label", "probability"))]
    request.write_rows(header, ([*cells, *likeliest(row)] for cells, row in rows), describe)


def _shown(column: str, cell: object) -> str:
    """Return a cell for the terminal. A long text is shortened, but a path stays usable."""
    text = str(cell)
    return text if column == "path" or len(text) <= _WIDEST else text[: _WIDEST - 1] + "…"
