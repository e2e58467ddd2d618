"""`toolkit predict --embeddings`: a vector of features for each image."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.data import named_images
from toolkit.modeling import forward_features
from toolkit.tasks import Task
from toolkit.utils import PredictionRequest, UserError, file_io


def write_embeddings(task: Task, request: PredictionRequest) -> None:
    """Write a row of features for each image, or an `.npz` file with `paths` and `features`.

    The features are the result of the task's `embed(images)`, if it has that method. Otherwise they
    are the outputs of `inference`, unless those are one number for each class or target; then they
    are the input of the model's head.

    Args:
        task: a task with `preprocess(image)`, in eval mode.
        request: the inputs and the output of the command.

    Raises:
        UserError: if the task does not turn an image into one vector, or no input can be read.
    """
    request.refuse_all_but()
    found = _features(task, request)
    first = next(found, None)
    if first is None:
        raise UserError("No input could be read, so nothing was written.")
    pairs = itertools.chain([first], found)
    if request.output and request.output.lower().endswith(".npz"):
        paths, features = zip(*pairs, strict=True)
        with file_io.atomic_write(Path(request.output).expanduser()) as file:
            np.savez(file, paths=np.array(paths), features=np.stack(features))
        print(f"Wrote the features of {len(paths)} images to {request.output}")
    else:
        columns = ["path", *(f"feature_{index}" for index in range(len(first[1])))]
        request.write_rows(columns, ([path, *row.tolist()] for path, row in pairs), _describe)


def _features(task: Any, request: PredictionRequest) -> Iterator[tuple[str, np.ndarray]]:
    if not (hasattr(task, "preprocess") and (hasattr(task, "embed") or hasattr(task, "predict"))):
        raise _no_embeddings(task)
    device = next(task.parameters()).device
    files = [path for path, _ in named_images(request.inputs)]
    for batch in request.batches(files, task.preprocess):
        paths, images = zip(*batch, strict=True)
        features = _embed(task, torch.stack(images).to(device))
        if not isinstance(features, Tensor) or features.ndim != 2:
            raise _no_embeddings(task)
        yield from zip(paths, features.float().cpu().numpy(), strict=True)


def _embed(task: Any, images: Tensor) -> Tensor:
    if hasattr(task, "embed"):
        return task.embed(images)
    outputs = task.inference((images, None))
    if getattr(outputs, "shape", None) == (len(images), task.info.get("num_classes")):
        return forward_features(task.model, images).embedding
    return outputs


def _no_embeddings(task: Task) -> UserError:
    return UserError(
        f"--embeddings needs a task that turns an image into one vector, and {task.cfg.TASK.NAME} "
        "does not. A task of your own can define preprocess(image) and embed(images)."
    )


def _describe(row: Sequence[Any]) -> str:
    return f"{row[0]}  " + " ".join(f"{value:.4g}" for value in row[1:])
