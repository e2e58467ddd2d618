"""The `detection` task."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY, BatchPlan, MapLoader, TrainLoader, eval_batches
from toolkit.modeling import MODEL_REGISTRY
from toolkit.tasks import TASK_REGISTRY, Phase, Task
from toolkit.utils import PredictionRequest, UserError, pictures

from .augmentation import Augmentations
from .data.classes import Joined, category_ids, class_names, label_map
from .data.orientation import mirror
from .drawing import Mark, class_colour, draw
from .mirroring import Detections, fuse
from .models.heads import adapt_checkpoint
from .padding import SharedPadding
from .predicting import write_detections
from .samples import Batch, EvaluationSamples, TrainingSamples, rescale, scaled, to_pixels

_TRAIN = "DATASETS.TRAIN"
_LARGEST_AUTO_SIDE, _LONGER_BY = 800, 5 / 3  # COCO's usual 800 and 1333


@TASK_REGISTRY.register(name="detection")
class DetectionTask(Task):
    """Trains an object detector, and scores it by COCO's average precision.

    A batch is a pair of lists: uint8 RGB images (3, H, W) of any sizes, and one target for each
    image. A target is a dict with `boxes` (N, 4: left, top, right and bottom, in pixels) and
    `labels` (N,).

    The model is called as torchvision's detectors are, with a list of float images from 0 to 1. In
    training, `model(images, targets)` returns a dict of losses. In eval mode, `model(images)`
    returns a dict of `boxes`, `scores` and `labels` for each image. The model's labels count from
    0, except in torchvision's R-CNNs, where 0 is the background. If the losses are not means over
    images, the model must have a method `count(targets)` that returns their denominator.

    Args:
        cfg: the run's config.
        info: the facts about the training data that `describe` returned.

    Attributes:
        classes: the class names, in the order of the labels.
        limits: the limits on an image's shorter and longer side, in pixels. An image is scaled,
            keeping its aspect ratio, until one side reaches its limit.

    Raises:
        UserError: if the model is a torchvision R-CNN that has no output for the background.
    """

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self.classes: list[str] = self.info["classes"]
        sides = sorted(cfg.INPUT.SIZE) or [self.info["shorter_side"]]
        self.limits = sides[0], sides[1] if len(sides) > 1 else round(sides[0] * _LONGER_BY)
        self.flips = cfg.TEST.FLIP
        offered = {"classes": self.classes, "blueprint": self.info.get("blueprint")}
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL, **offered)
        if hasattr(self.model, "blueprint"):
            self.info["blueprint"] = self.model.blueprint
        self.first_label = int(isinstance(self.model, GeneralizedRCNN))
        scores = dict(self.model.named_modules()).get("roi_heads.box_predictor.cls_score")
        if self.first_label and scores is not None and len(scores.weight) <= len(self.classes):
            raise UserError(
                "MODEL: torchvision's R-CNNs count the background as a class, so build this one "
                "with num_classes + 1."
            )

    # Data

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> Any:
        if spec.NAME not in DATASET_REGISTRY and os.path.exists(spec.NAME):
            raise UserError(
                f"{key}: a path does not say how {spec.NAME} is labelled. Name coco_json, "
                "voc_folder or yolo_folder, as in {NAME: voc_folder, ARGS: {root: FOLDER}}."
            )
        return super().build_dataset(cfg, spec, key)

    @classmethod
    def build_train_dataset(cls, cfg: CfgNode) -> Any:
        parts = [cls.build_dataset(cfg, spec, _TRAIN) for spec in cfg.DATASETS.TRAIN]
        return Joined(parts, _TRAIN) if len(parts) > 1 else next(iter(parts), None)

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        """Collect the facts about the training data that checkpoints store.

        Args:
            cfg: the run's config.
            dataset: the training dataset.

        Returns:
            A dict of `classes`, `num_classes`, `category_ids`, and `shorter_side`, which is the
            median of the images' shorter sides in pixels, at most 800.

        Raises:
            UserError: if the dataset is a stream, lists no `classes`, or has no boxes.
        """
        classes = class_names(dataset, _TRAIN)
        if not any(getattr(dataset, "box_counts", dict.fromkeys(classes, 1)).values()):
            raise UserError(f"{_TRAIN} has no boxes to learn from. Check its annotations.")
        sides = torch.as_tensor(getattr(dataset, "shorter_sides", [_LARGEST_AUTO_SIDE]))
        return {
            "classes": classes,
            "num_classes": len(classes),
            "category_ids": category_ids(dataset, classes),
            "shorter_side": min(int(sides.median()), _LARGEST_AUTO_SIDE),
        }

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        datasets = super().build_eval_datasets(split)
        for name, dataset in datasets.items():
            label_map(dataset, self.classes, key := f"DATASETS.{split}: {name}")
            if not any(getattr(dataset, "box_counts", {"": 1}).values()):
                raise UserError(f"{key} has no boxes, so no AP. Use `toolkit predict` on it.")
        return datasets

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        samples = TrainingSamples(dataset, self.classes, self.limits, Augmentations(self.cfg))
        return MapLoader(samples, plan, self.build_sampler(dataset))

    def build_eval_loader(self, dataset: Any, plan: BatchPlan) -> Iterable[Any]:
        samples = EvaluationSamples(dataset, self.classes, self.limits, "The evaluation data")
        return eval_batches(samples, plan)

    # Training

    def adapt_checkpoint(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        return adapt_checkpoint(state, self.model, self.classes, self.cfg.MODEL.WEIGHTS)

    def hooks(self) -> list[Any]:
        return [SharedPadding()]

    def phases(self) -> list[Phase]:
        count: Any = getattr(self.model, "count", None)
        return [Phase("train", self.loss, count=count and (lambda batch: count(batch[1])))]

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        """Compute the model's losses for a training batch.

        Args:
            batch: the images and their targets.

        Returns:
            The model's scalar losses by name, with any `loss_` prefix removed.
        """
        images, targets = batch
        targets = [each | {"labels": each["labels"] + self.first_label} for each in targets]
        losses = self.model([image / 255 for image in images], targets)
        return {name.removeprefix("loss_"): loss for name, loss in losses.items()}

    def draw_batch(self, batch: Batch) -> list[Tensor]:
        """Draw the true boxes and their class names on the images of a batch.

        Args:
            batch: a training or evaluation batch.

        Returns:
            One uint8 picture (3, H, W) for each image.
        """
        drawn = []
        for image, target in zip(*batch, strict=True):
            boxes, labels = (torch.as_tensor(target[key]).cpu() for key in ("boxes", "labels"))
            if "size" in target:  # an evaluation batch has its boxes on the unscaled image
                boxes = rescale(boxes.view(-1, 4), target["size"], image.shape[1:])
            pairs = zip(boxes.tolist(), labels.tolist(), strict=True)
            drawn.append(draw(image, [Mark(b, self.classes[k], class_colour(k)) for b, k in pairs]))
        return drawn

    def input_images(self, batch: Batch) -> Tensor:
        """Draw a batch with its boxes on one sheet, because its images differ in size.

        Args:
            batch: a training or evaluation batch.

        Returns:
            One picture (1, 3, H, W), with values from 0 to 1.
        """
        return pictures.grid(self.draw_batch(batch), columns=4)[None] / 255

    # Inference

    def default_evaluators(self) -> list[Any]:
        return ["coco"]

    def inference(self, batch: Batch) -> list[Detections]:
        """Detect the objects in each image of an evaluation batch.

        Args:
            batch: scaled images, and targets whose `size` is the original (height, width).

        Returns:
            For each image, a dict as `detect` returns it, in the original image's coordinates.
        """
        return [self._find(image, target["size"]) for image, target in zip(*batch, strict=True)]

    @torch.no_grad()
    def detect(self, image: Any) -> Detections:
        """Find the objects in one image. The task must be in eval mode, as `load_task` returns it.

        Args:
            image: a PIL image, or a uint8 tensor (C, H, W) with 1 or 3 channels, of any size.

        Returns:
            A dict of CPU tensors, sorted by falling score: `boxes` (N, 4: left, top, right and
            bottom, in the image's pixels), `scores` (N,), and `labels` (N,), which index `classes`.

        Raises:
            UserError: if `image` has another type or number of channels.
        """
        pixels, device = to_pixels(image), next(self.parameters()).device
        return self._find(scaled(pixels, self.limits).to(device), pixels.shape[1:])

    def write_predictions(self, request: PredictionRequest) -> None:
        ids, threshold = self.info["category_ids"], self.cfg.DETECTION.DRAW_THRESHOLD
        write_detections(request, self.detect, self.classes, ids, threshold)

    def _find(self, pixels: Tensor, own_size: Sequence[int]) -> Detections:
        """Run one image alone, so that its result does not depend on the padding of a batch."""
        height, width = pixels.shape[1:]
        found = self._run(pixels)
        if self.flips:
            other = self._run(pixels.flip(2))
            other["boxes"] = mirror(other["boxes"], (height, width))
            settings = self.cfg.DETECTION
            found = fuse([found, other], settings.NMS_THRESHOLD, settings.MAX_DETECTIONS)
        return found | {"boxes": rescale(found["boxes"], (height, width), own_size)}

    def _run(self, pixels: Tensor) -> Detections:
        # Half precision is too coarse for box coordinates.
        with torch.autocast(pixels.device.type, enabled=False):
            (found,) = self.model([pixels / 255])
        boxes, scores, labels = (found[key].cpu() for key in ("boxes", "scores", "labels"))
        kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
        return {
            "boxes": boxes[kept],
            "scores": scores[kept],
            "labels": labels[kept] - self.first_label,
        }
