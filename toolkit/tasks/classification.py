"""Image classification: one label for each image."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import (
    BatchPlan,
    TrainLoader,
    describe_images,
    index_of,
)
from toolkit.data.images.batching import check_targets
from toolkit.data.images.transforms.erasing import DualCutout
from toolkit.modeling import (
    dual_cutout_loss,
    model_preprocessing,
)
from toolkit.utils import Registry, UserError, events

from .criterion import Criterion
from .image_model import ImageModelTask
from .label_checks import check_class_names
from .task import TASK_REGISTRY, Loss


@TASK_REGISTRY.register(name="classification")
class ClassificationTask(ImageModelTask):
    """Classifies images, by training `MODEL` with `LOSS` on augmented images and labels.

    A batch is `(images, targets)`, with normalised images of shape (N, C, H, W). The targets are
    class indices (N,), or class probabilities (N, K) after mixup or CutMix. The model must return
    logits of shape (N, K).
    """

    _dual_cutout: DualCutout | None = None

    def build(self, registry: Registry, spec: Any, key: str = "", /, **offered: Any) -> Any:
        """Like `Task.build`, but offer more values.

        All components may take `class_counts`, if the dataset lists its labels. Evaluators may also
        take the images' `mean` and `std`, and the files' `paths`.
        """
        if "class_counts" in self.info:
            offered.setdefault("class_counts", self.info["class_counts"])
        if "dataset_name" in offered:
            paths = index_of(offered["dataset"]).paths
            offered = {"mean": self.spec.mean, "std": self.spec.std, "paths": paths, **offered}
        return super().build(registry, spec, key, **offered)

    # Data

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        """Return the classes, the preprocessing and, if the labels are listed, `class_counts`.

        Raises:
            UserError: if there are fewer than two classes, a label is out of range, or the labels
                are clearly measurements and not classes.
        """
        index = index_of(dataset)
        classes = index.classes
        if len(classes) < 2:
            found = f"only the class {classes[0]!r}" if classes else "no classes"
            raise UserError(
                f"DATASETS.TRAIN has {found}. A folder needs a subfolder for each class, and a "
                "dataset the list of their names as `classes`."
            )
        check_class_names(index)
        spec = describe_images(cfg, dataset, model_preprocessing(cfg.MODEL, cfg.INPUT))
        info = {"classes": classes, "num_classes": len(classes), **spec.to_info()}
        if index.labels is not None:
            labels = check_targets(torch.tensor(index.labels), len(classes))
            info["class_counts"] = np.bincount(labels, minlength=len(classes)).tolist()
        return info

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        loader: Any = super().build_train_loader(dataset, plan)
        self._dual_cutout = loader.pipeline.dual_cutout
        return loader

    def loader_options(self) -> dict[str, Any]:
        return {"num_classes": self.info["num_classes"]}

    # Training

    def loss(self, batch: tuple[Tensor, Tensor]) -> Loss:
        """Apply `LOSS` to the logits and targets. Also set `outputs` and log `train_accuracy`."""
        images, targets = batch
        if self._dual_cutout is None:
            loss = super().loss(batch)
        else:
            first, second = (self.run_model(view) for view in images.chunk(2, dim=1))
            self.outputs = (first + second).detach() / 2
            function, alpha = self.criterion.function, self._dual_cutout.alpha
            of_both = Criterion(
                lambda pair, labels: dual_cutout_loss(function, pair[0], pair[1], labels, alpha)
            )
            loss = of_both((first, second), targets)
        events.log("train_accuracy", _accuracy(self.outputs, targets))
        return loss

    # Evaluation and prediction

    def inference(self, batch: tuple[Tensor, Any]) -> Tensor:
        """Return the logits (N, K).

        With `TEST.FLIP` or `TEST.SHIFT`, return the log of the mean probability over the views.
        """
        views = self.view_outputs(batch[0])
        if len(views) == 1:
            return views[0][1]
        weighted = [logits.float().log_softmax(1) + math.log(weight) for weight, logits in views]
        return torch.stack(weighted).logsumexp(0)

    def predict(self, images: Tensor) -> Tensor:
        """Return probabilities (N, K) for preprocessed images (N, C, H, W). Use eval mode."""
        return self.inference((self.laid_out(images), None)).float().softmax(1)

    def default_evaluators(self) -> list[Any]:
        return ["classification"]


def _accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    """With mixed targets, a prediction scores the predicted class's share of the target."""
    predicted = logits.argmax(1)
    hits = predicted == targets if targets.ndim == 1 else targets.gather(1, predicted[:, None])
    return hits.mean(dtype=torch.float32)
