"""Predictions for image files, from any task that has `preprocess(image)` and `predict(batch)`."""

from collections.abc import Iterable, Iterator, Sequence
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


def predict_batch(task: Any, inputs: Sequence[Tensor], width: int) -> Tensor:
    """Return the task's outputs (N, `width`) on the CPU, for N results of its `preprocess`."""
    outputs: Tensor = task.predict(torch.stack(list(inputs)).to(device_of(task)))
    if getattr(outputs, "shape", None) != (len(inputs), width):
        raise cannot_predict(task)
    return outputs.float().cpu()


def predict_files(
    task: Any, request: PredictionRequest, names: Sequence[str], *flags: str
) -> Iterator[tuple[str, Tensor]]:
    """Yield the path of each image in `request`, with its row of the task's outputs.

    `names` are those of the outputs, and `flags` those of the command that the task understands.
    For output to the terminal, the paths are padded to the same width.
    """
    request.refuse_all_but(*flags)
    paths = [path for path, _ in named_images(request.inputs)]
    column = 0 if request.output else min(max(map(len, paths)), _WIDEST)
    for batch in request.batches(paths, task.preprocess):
        outputs = predict_batch(task, [image for _, image in batch], len(names))
        for (path, _), row in zip(batch, outputs, strict=True):
            yield path.ljust(column), row


def write_classes(task: Any, request: PredictionRequest) -> None:
    """Write the likeliest classes of each image."""
    if not is_image_classifier(task):
        raise cannot_predict(task)

    classes = task.info["classes"]
    rows = (([path], row) for path, row in predict_files(task, request, classes, "top"))
    write_top_classes(request, ["path"], rows, classes)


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

    def describe(row: Sequence[Any]) -> str:
        ranked = ", ".join(map("{} {:.1%}".format, row[first::2], row[first + 1 :: 2]))
        return "  ".join([*map(_shown, columns, row), ranked])

    ranks = ["", *(f"_{rank}" for rank in range(2, top + 1))]
    header = [*columns, *(name + rank for rank in ranks for name in ("label", "probability"))]
    request.write_rows(header, ([*cells, *likeliest(row)] for cells, row in rows), describe)


def _shown(column: str, cell: Any) -> str:
    """Return a cell for the terminal. A long text is shortened, but a path stays usable."""
    text = str(cell)
    return text if column == "path" or len(text) <= _WIDEST else text[: _WIDEST - 1] + "…"
