"""The `knn_features` task: a kNN and a linear probe on features in an `.npz` file."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.config import CfgNode
from toolkit.data import DatasetLike, Datasets, ImageSpec, ResidentImages
from toolkit.modeling import MODEL_REGISTRY
from toolkit.tasks import TASK_REGISTRY, write_top_classes
from toolkit.utils import Info, PredictionRequest, Settings, Size, UserError, file_io

from .task import KnnTask


class FeatureFile:
    """An `.npz` file with the arrays `X_<split>` and `y_<split>`, and optionally `classes`.

    `classes` holds the names of the labels. If the file does not have this layout, every method
    raises a UserError that describes the layout. Reading the file runs no code.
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

    def vectors(self, name: str) -> Tensor:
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
        vectors = self.vectors(f"X_{split}")
        labels = self._array(f"y_{split}")
        if labels.shape[:1] != vectors.shape[:1] or labels.size != len(vectors):
            raise self._error(f"has {len(vectors)} rows in X_{split}, but y_{split} {labels.shape}")
        labels = labels.ravel()
        are_numbers = labels.dtype.kind not in "US"
        if are_numbers:
            if not (abs(labels) < 2.0**63).all() or (labels % 1).any():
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


@MODEL_REGISTRY.register()
def linear_probe(num_classes: int, in_channels: int, image_size: Size) -> nn.Module:
    """One linear layer on the flattened input.

    Args:
        num_classes: The number of logits.
        in_channels: The input's channels, which for stored features is their size.
        image_size: The input's height and width, which for stored features are 1.

    Returns:
        A model from inputs (N, C, H, W) to logits (N, num_classes).
    """
    width = in_channels * image_size[0] * image_size[1]
    return nn.Sequential(nn.Flatten(), nn.Linear(width, num_classes))


@TASK_REGISTRY.register("knn_features")
class StoredFeaturesTask(KnnTask):
    """Runs the `knn` task on feature vectors that are stored in `.npz` files.

    Each vector is treated as an image of one pixel, and is not normalised. A file in
    `DATASETS.TRAIN`, `VAL` or `TEST` provides its `X_train`, `X_val` or `X_test`. If
    `DATASETS.TEST` is empty, the `X_test` of the training files is scored.
    """

    sample_noun = "samples"
    has_images = False

    def configured_preprocessing(self) -> Settings:
        return {}

    @classmethod
    def read_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> DatasetLike:
        if spec.ARGS:
            raise UserError(f"{key}: {spec.NAME} is a file of features, which takes no ARGS.")
        return FeatureFile(spec.NAME).dataset(key.removeprefix("DATASETS.").lower())

    @classmethod
    def join_datasets(cls, parts: list[Any]) -> DatasetLike:
        widths = {part.images.shape[1] for part in parts}
        if len(widths) > 1:
            raise UserError(f"DATASETS.TRAIN mixes features of the sizes {sorted(widths)}.")
        return super().join_datasets(parts)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: ResidentImages) -> Info:  # type: ignore[override]
        classes = dataset.classes
        if len(classes) < 2:
            raise UserError(f"DATASETS.TRAIN has only the class {classes[0]!r}. It needs two.")
        spec = ImageSpec((1, 1), dataset.images.shape[1], mean=(0.0,), std=(1.0,))
        counts = dataset.targets.bincount(minlength=len(classes)).tolist()
        facts = {"classes": classes, "num_classes": len(classes), "class_counts": counts}
        return facts | spec.to_info()

    def build_eval_datasets(self, split: str) -> Datasets:
        datasets = super().build_eval_datasets(split)
        specs = self.cfg.DATASETS.TRAIN
        if split == "TEST" and not datasets:
            for number, spec in enumerate(specs, 1):
                file = FeatureFile(spec.NAME)
                name = f"test_{number}" if len(specs) > 1 else "test"
                if {"X_test", "y_test"} & set(file.names):
                    datasets[name] = self.checked(file.dataset("test"), f"X_test of {file.path}")
        return datasets

    def checked(self, dataset: ResidentImages, key: str) -> DatasetLike:  # type: ignore[override]
        self._check_width(dataset.images.shape[1], key)
        return super().checked(dataset, key)

    def _check_width(self, width: int, name: str) -> None:
        if width != self.spec.in_channels:
            raise UserError(
                f"{name} has features of size {width}, but those of training have "
                f"{self.spec.in_channels}. Compute both with the same backbone."
            )

    def write_predictions(self, request: PredictionRequest) -> None:
        """Classify the rows of each file's `X_test`."""
        request.refuse_all_but("top")

        def predictions() -> Iterator[tuple[list[object], Tensor]]:
            for name in request.inputs:
                vectors = FeatureFile(name).vectors("X_test")
                self._check_width(vectors.shape[1], name)
                batches = vectors.split(request.batch_size)
                found = torch.cat([self.predict(each.to(self.bank.mean)).cpu() for each in batches])
                for row, probabilities in enumerate(found):
                    yield [name, row], probabilities

        write_top_classes(request, ["path", "row"], predictions(), self.info["classes"])
