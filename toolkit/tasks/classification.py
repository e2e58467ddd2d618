"""Image classification: one label for each image."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import (
    BatchPlan,
    TrainLoader,
    describe_images,
)
from toolkit.data.images.datasets.views import classes_of, labels_of
from toolkit.data.images.ops import in_layout
from toolkit.data.images.reader import check_targets
from toolkit.data.images.transforms.erasing import DualCutout
from toolkit.modeling import (
    LOSS_REGISTRY,
    MODEL_REGISTRY,
    dual_cutout_loss,
    evaluation_mode,
    model_preprocessing,
)
from toolkit.utils import Registry, UserError, events

from .averaging import MeanTrial
from .image import ImageTask
from .losses import CriterionCount, apply_criterion, is_summed
from .task import TASK_REGISTRY, Loss, Phase

logger = logging.getLogger(__name__)


@TASK_REGISTRY.register(name="classification")
class ClassificationTask(ImageTask):
    """Trains `MODEL` with `LOSS` on augmented images and their labels.

    A batch is `(images, targets)`. Targets are class indices, or class probabilities (N, K) after
    mixing.

    Attributes:
        outputs: the detached logits of the latest training chunk, for hooks.
    """

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL)
        self.criterion = self.build(LOSS_REGISTRY, cfg.LOSS)
        self.outputs: Tensor | None = None
        self.channels_last = self._choose_layout()
        if cfg.MODEL.CHANNELS_LAST is True and not cfg.DISTRIBUTED.FSDP:
            # Convolutions follow their input's layout anyway. Converting the weights saves a
            # copy, but breaks any optimizer or hook that flattens them with `view`.
            for weight in (p for p in self.model.parameters() if p.ndim == 4):
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        self._dual_cutout: DualCutout | None = None
        self._mean_trial = MeanTrial(cfg, self.criterion)

    def build(self, registry: Registry, spec: Any, key: str = "", /, **offered: Any) -> Any:
        """Also offers `class_counts`, and to evaluators `mean`, `std` and the files' `paths`."""
        if "class_counts" in self.info:
            offered.setdefault("class_counts", self.info["class_counts"])
        if "dataset_name" in offered:
            paths = getattr(offered["dataset"], "paths", None)
            offered = {"mean": self.spec.mean, "std": self.spec.std, "paths": paths, **offered}
        return super().build(registry, spec, key, **offered)

    def _choose_layout(self) -> bool:
        wanted = self.cfg.MODEL.CHANNELS_LAST
        if wanted != "auto":
            return bool(wanted)
        images = torch.zeros(2, self.spec.in_channels, *self.spec.image_size)
        try:
            with evaluation_mode(self.model):
                self.model(in_layout(images, last=True))
        except RuntimeError as error:  # any other cause comes back at the first step
            logger.info("Not using channels-last: the model fails with it (%s).", error)
            return False
        return True

    # Data

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        classes = classes_of(dataset)
        if len(classes) < 2:
            found = f"only the class {classes[0]!r}" if classes else "no classes"
            raise UserError(
                f"DATASETS.TRAIN has {found}. A folder needs a subfolder for each class, and a "
                "dataset the list of their names as `classes`."
            )
        spec = describe_images(cfg, dataset, model_preprocessing(cfg.MODEL.NAME))
        info = {"classes": classes, "num_classes": len(classes), **spec.to_info()}
        if _lists_labels(dataset):
            labels = check_targets(torch.tensor(labels_of(dataset)), len(classes))
            info["class_counts"] = np.bincount(labels, minlength=len(classes)).tolist()
        return info

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        loader: Any = super().build_train_loader(dataset, plan)
        self._dual_cutout = loader.pipeline.dual_cutout
        return loader

    def loader_options(self) -> dict[str, Any]:
        return {"num_classes": self.info["num_classes"], "channels_last": self.channels_last}

    # Training

    def phases(self) -> list[Phase]:
        count = CriterionCount(
            self.criterion, self.cfg.RULES, type(self).loss is ClassificationTask.loss
        )
        summed = is_summed(self.criterion, self.cfg.RULES)
        by_targets = (lambda batch: count(batch[1])) if count.counter else None
        return [Phase("train", self.loss, count=by_targets, reduction="sum" if summed else "mean")]

    def loss(self, batch: tuple[Tensor, Tensor]) -> Loss:
        images, targets = batch
        loss: Loss
        if self._dual_cutout is None:
            logits = self._logits(images)
            if type(self).phases is ClassificationTask.phases:
                self._mean_trial(self, logits, targets)
            loss = apply_criterion(self.criterion, logits, targets, self.cfg.RULES)
        else:
            first, second = (self._logits(view) for view in images.chunk(2, dim=1))
            loss = dual_cutout_loss(self.criterion, first, second, targets, self._dual_cutout.alpha)
            logits = (first + second) / 2
        self.outputs = logits.detach()
        events.log("train_accuracy", _accuracy(self.outputs, targets))
        return loss

    def _logits(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images)
        if isinstance(logits, Tensor) and logits.shape[1:] == (self.info["num_classes"],):
            return logits
        found = (
            f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        )
        raise UserError(
            f"MODEL must return logits of shape (N, {self.info['num_classes']}), one for each "
            f"class of the data, but returned {found}. Let it take the argument num_classes."
        )

    # Evaluation and prediction

    def inference(self, batch: tuple[Tensor, Any]) -> Tensor:
        """Logits; with `TEST.FLIP`, the log of the mean probability over both mirror images."""
        images = batch[0]
        logits = self._logits(images)
        if not self.cfg.TEST.FLIP:
            return logits
        both = torch.stack([logits, self._logits(images.flip(3))])
        return both.float().log_softmax(2).logsumexp(0) - math.log(2)

    def predict(self, images: Tensor) -> Tensor:
        """Class probabilities (N, K) for a stack of preprocessed images. Call it in eval mode."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return self.inference((images.contiguous(memory_format=layout), None)).float().softmax(1)

    def default_evaluators(self) -> list[Any]:
        return ["classification"]


def _lists_labels(dataset: Any) -> bool:
    return any(getattr(dataset, name, None) is not None for name in ("labels", "targets"))


def _accuracy(logits: Tensor, targets: Tensor) -> Tensor:
    """Mixed targets give credit by their share, as in the loss."""
    predicted = logits.argmax(1)
    hits = predicted == targets if targets.ndim == 1 else targets.gather(1, predicted[:, None])
    return hits.mean(dtype=torch.float32)
