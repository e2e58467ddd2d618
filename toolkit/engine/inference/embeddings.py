"""`toolkit predict --embeddings`: a vector of features for each input."""

import os
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.modeling import forward_features
from toolkit.tasks import Task
from toolkit.tasks.predicting import predict_files
from toolkit.utils import PredictionRequest, UserError, file_io
from toolkit.utils.device import device_of


def write_embeddings(task: Task, request: PredictionRequest) -> None:
    """Write a row of features for each input, or an `.npz` file with the inputs and `features`.

    For images, which are listed as `paths`, the features are the result of the task's
    `embed(images)`, if it has that method. Otherwise they are the outputs of `inference`, unless
    those are one number for each class or target; then they are the input of the model's head.

    A task with other `inputs`, such as texts, defines `embed_inputs(request)`, which yields each
    input as a string, together with its vector.

    Args:
        task: a task with `preprocess(image)` or `embed_inputs(request)`, in eval mode.
        request: the inputs and the output of the command.

    Raises:
        UserError: if the task does not turn an input into one vector, or no input can be read.
    """
    request.refuse_all_but()
    if embed_inputs := getattr(task, "embed_inputs", None):
        column, found = "input", embed_inputs(request)
    elif hasattr(task, "preprocess") and (hasattr(task, "embed") or hasattr(task, "predict")):
        column, found = "path", predict_files(task, request, predict=_embed)
    else:
        raise _cannot_embed(task)
    first = next(found, None)
    if not first:
        raise UserError("No input could be read, so nothing was written.")
    pairs = chain([first], found)
    if str(request.output).lower().endswith(".npz"):
        names, vectors = zip(*pairs, strict=True)
        arrays: dict[str, Any] = {
            f"{column}s": names,
            "features": torch.stack(vectors).float().cpu(),
        }
        with file_io.atomic_write(os.path.expanduser(str(request.output))) as file:
            np.savez(file, **arrays)
        print(f"Wrote the features of {len(names)} inputs to {request.output}")
    else:
        columns = [column, *(f"feature_{index}" for index in range(len(first[1])))]
        request.write_rows(columns, ([name, *row.tolist()] for name, row in pairs), _describe)


def _cannot_embed(task: Task) -> UserError:
    return UserError(
        f"--embeddings needs a task that turns an input into one vector, and {task.cfg.TASK.NAME} "
        "does not. A task of your own can define preprocess(image) and embed(images), or "
        "embed_inputs(request)."
    )


def _embed(task: Any, images: Tensor) -> Tensor:
    images = images.to(device_of(task))
    if hasattr(task, "embed"):
        features = task.embed(images)
    else:
        features = task.inference((images, None))
        if getattr(features, "shape", None) == (len(images), task.info.get("num_classes")):
            features = forward_features(task.model, images).embedding
    if getattr(features, "ndim", 0) != 2:
        raise _cannot_embed(task)
    return features.cpu()


def _describe(row: Sequence[object]) -> str:
    return f"{row[0]}  " + " ".join(f"{value:.4g}" for value in row[1:])
