"""`toolkit predict` for features."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toolkit.data import named_images
from toolkit.utils import PredictionRequest, UserError, file_io


def wants_arrays(request: PredictionRequest) -> bool:
    return (request.output or "").lower().endswith(".npz")


def write_features(task: Any, request: PredictionRequest) -> None:
    """Write one row of features per image, or an `.npz` file with `paths` and `features`."""
    request.refuse_all_but()
    found = _features(task, request)
    if not wants_arrays(request):
        columns = ["path", *(f"feature_{index}" for index in range(task.width))]
        request.write_rows(columns, ([path, *row.tolist()] for path, row in found), _describe)
        return
    if not (pairs := list(found)):
        raise UserError("No input could be read, so nothing was written.")
    paths, features = zip(*pairs, strict=True)
    with file_io.atomic_write(Path(str(request.output)).expanduser()) as file:
        np.savez(file, paths=np.array(paths), features=np.stack(features))
    print(f"Wrote the features of {len(paths)} images to {request.output}")


def _features(task: Any, request: PredictionRequest) -> Iterator[tuple[str, np.ndarray]]:
    device = next(task.parameters()).device
    files = [path for path, _ in named_images(request.inputs)]
    for batch in request.batches(files, task.preprocess):
        paths, images = zip(*batch, strict=True)
        features = task.inference((torch.stack(images).to(device), None))
        yield from zip(paths, features.cpu().numpy(), strict=True)


def _describe(row: Sequence[Any]) -> str:
    return f"{row[0]}  " + " ".join(f"{value:.4g}" for value in row[1:])
