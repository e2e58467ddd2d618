"""Features that were computed earlier, in an `.npz` file. Reading one runs no code."""

import numpy as np
import torch

from toolkit.data import ResidentImages
from toolkit.utils import UserError, file_io


class FeatureFile:
    """An `.npz` file with the arrays `X_<split>` and `y_<split>`, and optionally `classes`.

    `classes` holds the names of the labels. If the file does not have this layout, every method
    raises a UserError that describes the layout.
    """

    def __init__(self, name: str) -> None:
        self.path = file_io.local_path(name)
        if self.path.suffix.lower() in (".pkl", ".pickle"):
            raise self._error("is a pickle, which could run code. The knn README converts one")
        try:
            self._arrays = np.load(self.path, allow_pickle=False)
            self.names = self._arrays.files
        except Exception:  # NumPy and zipfile report a wrong file as one of many types.
            raise self._error("is missing, is damaged, or is not an .npz file") from None

    def vectors(self, name: str) -> torch.Tensor:
        """Return the array `name` as float32 (N, D, 1, 1), so that the image loaders accept it."""
        values = self._array(name)
        if values.ndim != 2 or not values.size or values.dtype.kind not in "fiub":
            raise self._error(f"has {name} of shape {values.shape} and type {values.dtype}")
        values = values.astype(np.float32, "C")
        is_finite = np.isfinite(values).all(1)
        if not is_finite.all():
            raise UserError(f"{self.path}: row {is_finite.argmin()} of {name} is NaN or infinite.")
        return torch.from_numpy(values)[..., None, None]

    def dataset(self, split: str) -> ResidentImages:
        vectors, labels = self.vectors(f"X_{split}"), self._array(f"y_{split}")
        if labels.shape[:1] != (len(vectors),) or labels.size != len(vectors):
            raise self._error(f"has {len(vectors)} rows in X_{split}, but y_{split} {labels.shape}")
        labels, are_numbers = labels.ravel(), labels.dtype.kind not in "US"
        if are_numbers:
            if not np.isfinite(labels).all() or (labels % 1).any():
                raise self._error(f"has labels in y_{split} that are not whole numbers")
            labels = labels.astype(np.int64)
        if are_numbers and "classes" in self.names:
            classes = self._array("classes").ravel()
            if labels.min() < 0 or labels.max() >= len(classes):
                raise self._error(f"has labels in y_{split} that are not indices into `classes`")
        else:
            classes, labels = np.unique(labels, return_inverse=True)
        return ResidentImages(vectors, torch.from_numpy(labels), classes.astype(str).tolist())

    def _array(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise self._error(f"has no {name}, only: {', '.join(self.names[:10])}")
        try:
            return np.asarray(self._arrays[name])
        except Exception:
            raise self._error(f"has a {name} that is damaged, or holds Python objects") from None

    def _error(self, problem: str) -> UserError:
        return UserError(
            f"{self.path} {problem}.\nStored features are an .npz file, as np.savez writes it, "
            "with X_train (samples × features) and y_train (a whole number or a name for each "
            "sample), and likewise X_test and y_test."
        )
