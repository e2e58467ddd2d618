"""Features that were computed earlier, in an `.npz` file. Reading one runs no code."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.data import ResidentImages
from toolkit.utils import UserError, file_io

from .features import Extracted

_LAYOUT = (
    "Stored features are an .npz file, as np.savez writes it, with X_train (samples × features) "
    "and y_train (a whole number or a name for each sample), and likewise X_test and y_test."
)


class FeatureFile:
    """An `.npz` file with the arrays `X_<split>` and `y_<split>`, and optionally `classes`.

    `classes` holds the names of the labels. If the file does not have this layout, every method
    raises a UserError that describes the layout.
    """

    def __init__(self, name: str) -> None:
        self.path = path = file_io.local_path(name)
        if path.suffix.lower() in (".pkl", ".pickle"):
            raise self._error("is a pickle, which could run code. The knn README converts one")
        try:
            self._arrays = np.load(path, allow_pickle=False)
            self.names: list[str] = self._arrays.files
        except Exception:  # NumPy and zipfile report a wrong file as one of many types.
            raise self._error("is missing, is damaged, or is not an .npz file") from None

    def vectors(self, name: str) -> Tensor:
        """Return the array `name` as float32 (N, D, 1, 1), so that the image loaders accept it."""
        values = self._array(name)
        if values.ndim != 2 or not values.size or values.dtype.kind not in "fiub":
            raise self._error(f"has {name} of shape {values.shape} and type {values.dtype}")
        vectors = torch.from_numpy(values.astype(np.float32, order="C"))
        is_finite = vectors.isfinite().all(1)
        if not is_finite.all():
            raise UserError(
                f"{self.path}: row {is_finite.byte().argmin()} of {name} is NaN or infinite."
            )
        return vectors[:, :, None, None]

    def dataset(self, split: str) -> ResidentImages:
        vectors, labels = self.vectors(f"X_{split}"), self._array(f"y_{split}")
        if labels.shape not in ((len(vectors),), (len(vectors), 1)):
            raise self._error(f"has {len(vectors)} rows in X_{split}, but y_{split} {labels.shape}")
        if labels.dtype.kind not in "US":
            if not (np.isfinite(labels).all() and (labels == labels.astype(np.int64)).all()):
                raise self._error(f"has labels in y_{split} that are not whole numbers")
            labels = labels.astype(np.int64)
        values, targets = np.unique(labels.ravel(), return_inverse=True)
        if "classes" in self.names and values.dtype.kind == "i":
            names = self._array("classes").ravel()
            if values[0] < 0 or values[-1] >= len(names):
                raise self._error(f"has labels in y_{split} that are not indices into `classes`")
            values, targets = names, labels.ravel()
        return ResidentImages(vectors, torch.from_numpy(targets), values.astype(str).tolist())

    def _array(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise self._error(f"has no {name}, only: {', '.join(self.names[:10])}")
        try:
            return np.asarray(self._arrays[name])
        except Exception:
            raise self._error(f"has a {name} that is damaged, or holds Python objects") from None

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self.path} {problem}.\n{_LAYOUT}")


def write_feature_file(
    path: Path, train: Sequence[Extracted], test: Extracted, classes: Sequence[str]
) -> None:
    """Write the head's inputs as a file that `FeatureFile` reads, concatenating `train`."""
    arrays: dict[str, Any] = {"classes": np.array(classes)}
    for split, parts in ("train", train), ("test", [test]):
        arrays[f"X_{split}"] = torch.cat([part.embeddings for part in parts]).numpy()
        arrays[f"y_{split}"] = torch.cat([part.labels for part in parts]).numpy()
    with file_io.atomic_write(path) as file:
        np.savez(file, **arrays)
