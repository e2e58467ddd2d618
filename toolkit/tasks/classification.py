"""Image classification: one label for each image."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import (
    BatchPlan,
    ImageSpec,
    TrainLoader,
    build_dataset,
    build_image_loader,
    describe_images,
    image_eval_batches,
    join_and_split,
    match_classes,
)
from toolkit.data.datasets.views import classes_of, labels_of
from toolkit.data.image_ops import in_layout
from toolkit.data.image_reader import check_targets
from toolkit.data.image_spec import configured_fields
from toolkit.data.transforms.erasing import DualCutout
from toolkit.modeling import LOSS_REGISTRY, MODEL_REGISTRY, dual_cutout_loss, model_preprocessing
from toolkit.utils import Registry, UserError, events, seeding

from .task import TASK_REGISTRY, Loss, Phase, Task

logger = logging.getLogger(__name__)


@TASK_REGISTRY.register(name="classification")
class ClassificationTask(Task):
    """Trains `MODEL` with `LOSS` on augmented images and their labels.

    A batch is `(images, targets)`. Targets are class indices, or class probabilities (N, K) after
    mixing. `info` holds the classes and the preprocessing, so a checkpoint can predict by itself.

    Attributes:
        spec: the preprocessing.
        outputs: the detached logits of the latest training chunk, for hooks.
    """

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        # `info` may be a checkpoint's, evaluated now at another size.
        self.spec = ImageSpec.from_info({**info, **configured_fields(cfg)})
        self.info.update(self.spec.to_info())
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
        modes = {module: module.training for module in self.model.modules()}
        images = torch.zeros(2, self.spec.in_channels, *self.spec.image_size)
        try:
            with torch.no_grad(), seeding.isolated_rng():
                self.model.eval()(in_layout(images, last=True))
        except RuntimeError as error:  # any other cause comes back at the first step
            logger.info("Not using channels-last: the model fails with it (%s).", error)
            return False
        finally:
            for module, training in modes.items():
                module.training = training
        return True

    # Data

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> Any:
        return build_dataset(cfg, spec, key)

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> Any:
        return cls._split(cfg)[0]

    @classmethod
    def _split(cls, cfg: CfgNode) -> tuple[Any, Any]:
        parts = [cls.build_dataset(cfg, spec, "DATASETS.TRAIN") for spec in cfg.DATASETS.TRAIN]
        return join_and_split(cfg, parts)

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

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        if split == "VAL" and self.cfg.DATASETS.VAL_FRACTION:
            datasets = {"held_out": self._split(self.cfg)[1]}
        else:
            datasets = super().build_eval_datasets(split)
        return {
            name: match_classes(dataset, self.info["classes"], f"DATASETS.{split}: {name}")
            for name, dataset in datasets.items()
        }

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        # Resumed or fine-tuned, the classes are the checkpoint's, whatever order the data has now.
        dataset = match_classes(dataset, self.info["classes"], "DATASETS.TRAIN")
        sampler = self.build_sampler(dataset)
        loader = build_image_loader(self.cfg, dataset, plan, self.spec, sampler, **self._options())
        self._dual_cutout = loader.pipeline.dual_cutout
        return loader

    def build_eval_loader(self, dataset: Any, plan: BatchPlan) -> Iterable[Any]:
        return image_eval_batches(dataset, plan, self.spec, **self._options())

    def _options(self) -> dict[str, Any]:
        return {"num_classes": self.info["num_classes"], "channels_last": self.channels_last}

    # Training

    def phases(self) -> list[Phase]:
        count = getattr(self.criterion, "count", None)
        return [Phase("train", self.loss, count=count and (lambda batch: count(batch[1])))]

    def loss(self, batch: tuple[Tensor, Tensor]) -> Loss:
        images, targets = batch
        loss: Loss
        if self._dual_cutout is None:
            logits = self._logits(images)
            loss = self.criterion(logits, targets)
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

    def input_images(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.spec.to_uint8(batch[0][:, : self.spec.in_channels]) / 255

    def example_inputs(self) -> tuple[Tensor]:
        device = next((parameter.device for parameter in self.parameters()), None)
        return (torch.zeros(1, self.spec.in_channels, *self.spec.image_size, device=device),)

    # Evaluation and prediction

    def inference(self, batch: tuple[Tensor, Any]) -> Tensor:
        """Logits; with `TEST.FLIP`, the log of the mean probability over both mirror images."""
        images = batch[0]
        logits = self._logits(images)
        if not self.cfg.TEST.FLIP:
            return logits
        both = torch.stack([logits, self._logits(images.flip(3))])
        return both.float().log_softmax(2).logsumexp(0) - math.log(2)

    def preprocess(self, image: Any) -> Tensor:
        """A path, a PIL image or a C×H×W tensor, as evaluation would give it to the model."""
        return self.spec.preprocess(image)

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
