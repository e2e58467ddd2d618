"""The `knn_features` task: the kNN and a linear probe on stored features, with no backbone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.config import CfgNode
from toolkit.data import ImageSpec, ResidentImages
from toolkit.modeling import MODEL_REGISTRY
from toolkit.tasks import TASK_REGISTRY, write_top_classes
from toolkit.utils import PredictionRequest, UserError

from .stored import FeatureFile
from .task import KnnTask


@MODEL_REGISTRY.register()
def linear_probe(num_classes: int, in_channels: int, image_size: tuple[int, int]) -> nn.Module:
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


@TASK_REGISTRY.register(name="knn_features")
class StoredFeaturesTask(KnnTask):
    """Runs the `knn` task on feature vectors that are stored in `.npz` files.

    Each vector is treated as an image of one pixel, and is not normalised. A file in
    `DATASETS.TRAIN`, `VAL` or `TEST` provides its `X_train`, `X_val` or `X_test`. If
    `DATASETS.TEST` is empty, the `X_test` of the training files is scored.
    """

    sample_noun = "samples"
    has_images = False

    def configured_preprocessing(self) -> dict[str, Any]:
        return {}

    @classmethod
    def read_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> Any:
        if spec.ARGS:
            raise UserError(f"{key}: {spec.NAME} is a file of features, which takes no ARGS.")
        return FeatureFile(spec.NAME).dataset(key.removeprefix("DATASETS.").lower())

    @classmethod
    def join_datasets(cls, parts: list[Any]) -> Any:
        widths = {part.images.shape[1] for part in parts}
        if len(widths) > 1:
            raise UserError(f"DATASETS.TRAIN mixes features of the sizes {sorted(widths)}.")
        return super().join_datasets(parts)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: ResidentImages) -> dict[str, Any]:
        classes = dataset.classes
        if len(classes) < 2:
            raise UserError(f"DATASETS.TRAIN has only the class {classes[0]!r}. It needs two.")
        spec = ImageSpec((1, 1), dataset.images.shape[1], mean=(0.0,), std=(1.0,))
        counts = dataset.targets.bincount(minlength=len(classes)).tolist()
        facts = {"classes": classes, "num_classes": len(classes), "class_counts": counts}
        return facts | spec.to_info()

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        datasets, specs = super().build_eval_datasets(split), self.cfg.DATASETS.TRAIN
        if split == "TEST" and not datasets:
            for number, spec in enumerate(specs, 1):
                file, name = FeatureFile(spec.NAME), f"test_{number}" if len(specs) > 1 else "test"
                if {"X_test", "y_test"} & set(file.names):
                    datasets[name] = self.checked(file.dataset("test"), f"X_test of {file.path}")
        return datasets

    def checked(self, dataset: Any, key: str) -> Any:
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
