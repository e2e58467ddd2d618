"""The `detection` task."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import generalized_rcnn, ssd

from toolkit.checkpoint import is_toolkit_checkpoint
from toolkit.config import CfgNode
from toolkit.data import (
    DATASET_REGISTRY,
    BatchPlan,
    DatasetLike,
    ImageSpec,
    MapLoader,
    TrainLoader,
    align,
    describe_images,
    eval_batches,
    index_of,
)
from toolkit.engine import HookBase
from toolkit.evaluation import EvaluatorSpecs
from toolkit.modeling import MODEL_REGISTRY
from toolkit.tasks import TASK_REGISTRY, Phase, Shortcut, Task
from toolkit.utils import Info, State, UserError, pictures

from . import export
from .augmentation import Augmentations
from .data.coco import dataset_dicts
from .drawing import draw
from .evaluator import category_ids
from .geometry import MIRROR, Objects, rescaled, select, turned
from .keypoints import order_from_names, swapped
from .models.batching import SharedPadding
from .models.heads import for_classes
from .models.pooling import FastPooling
from .predicting import write_detections
from .samples import (
    ITEMS,
    Batch,
    EvaluationSamples,
    TrainingSamples,
    read_pixels,
    scaled,
    with_tensors,
)
from .views import merge

_TRAIN = "DATASETS.TRAIN"
# These give COCO's usual 800 and 1333.
_LARGEST_AUTO_SIDE = 800
_LONGER_BY = 5 / 3
_DECODING = ("in_channels", "bands", "value_range", "clip", "sample_type")
_DETECTED = ("boxes", "scores", "labels", "masks", "mask_boxes", "keypoints")


@TASK_REGISTRY.register("detection")
class DetectionTask(Task):
    """Trains a detector of boxes, masks or keypoints, and scores it by COCO's average precision.

    A batch is a pair of lists: images (C, H, W) of any sizes, and one target for each image. A
    target is a dict with `boxes` (N, 4: left, top, right and bottom, in pixels), `labels` (N,), and
    whatever else the dataset gives, such as `masks` (N, H, W) and `keypoints` (N, K, 3).

    The model is called as torchvision's detectors are, with a list of float images from 0 to 1. In
    training, `model(images, targets)` returns a dict of losses. In eval mode, `model(images)`
    returns a dict of `boxes`, `scores` and `labels` for each image. The dict may also have
    `keypoints`, and `masks` (N, 1, h, w) of probabilities at any resolution, which cover the whole
    image or else their `mask_boxes` (N, 4). The model's labels count from 0, except in
    torchvision's R-CNNs and SSDs, where 0 is the background.

    If the losses are not means over images, the model must have a method `count(targets)` that
    returns their denominator. Its attribute `learns` may list which of `masks` and `keypoints` it
    needs. Data without them is then refused, and the other is not prepared.

    Args:
        cfg: the run's config.
        info: the facts about the training data that `describe` returned. Without `classes`, the
            model must be a published one, and keeps its own.

    Attributes:
        classes: the class names, in the order of the labels.
        limits: the limits on an image's shorter and longer side, in pixels. An image is scaled,
            keeping its aspect ratio, until one side reaches its limit.

    Raises:
        UserError: if `INPUT.SIZE` has more than two numbers, or the model is a torchvision R-CNN
            that has no output for the background.
    """

    offers_channels_last = evaluates_published_models = True

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        _check_size(cfg)
        offered = {
            key: info[key] for key in ("classes", "keypoint_names", "blueprint") if info.get(key)
        }
        # Without classes, a model that is not published is built only to be refused below.
        offered["num_classes"] = len(offered.get("classes", [""]))
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL, **offered)
        if "classes" not in self.info:
            if not hasattr(self.model, "published"):
                raise UserError(
                    f"There are no weights to evaluate: {cfg.OUTPUT_DIR} has no checkpoint, and "
                    "MODEL is no published detector. Set MODEL.WEIGHTS."
                )
            # With a `sample_type`, an image is refused if it holds more than the model can take.
            self.info.update(self.model.published, sample_type="uint8")
        if hasattr(self.model, "blueprint"):
            self.info["blueprint"] = self.model.blueprint
        self.info.setdefault("in_channels", 3)
        self.classes = self.info["classes"]
        self.spec = ImageSpec.from_info(self.info | {"image_size": (1, 1), "mean": 0, "std": 1})
        sides = sorted(cfg.INPUT.SIZE) or [self.info["shorter_side"]]
        self.limits = sides[0], sides[1] if len(sides) > 1 else round(sides[0] * _LONGER_BY)
        longer_by = self.limits[1] / self.limits[0]
        test_sides = cfg.DETECTION.TEST_SIZES or sides[:1]
        self.test_limits = [(side, round(side * longer_by)) for side in test_sides]
        self.mirrored = [False, True] if cfg.TEST.FLIP else [False]
        self.learns = getattr(self.model, "learns", None)
        stated = cfg.DETECTION.KEYPOINT_FLIP or self.info.get("keypoint_flip")
        self.flip_order = stated or order_from_names(self.info.get("keypoint_names", ()))
        self.first_label = int(isinstance(self.model, generalized_rcnn.GeneralizedRCNN | ssd.SSD))
        scores = dict(self.model.named_modules()).get("roi_heads.box_predictor.cls_score")
        if self.first_label and scores is not None and len(scores.weight) <= len(self.classes):
            raise UserError(
                "MODEL: torchvision's R-CNNs count the background as a class, so build this one "
                "with num_classes + 1."
            )

    # Data

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> DatasetLike:
        if spec.NAME not in DATASET_REGISTRY and os.path.exists(spec.NAME):
            raise UserError(
                f"{key}: a path does not say how {spec.NAME} is labelled. Name coco_json, "
                "voc_folder or yolo_folder, as in {NAME: voc_folder, ARGS: {root: FOLDER}}."
            )
        dataset = super().build_dataset(cfg, spec, key)
        if type(dataset) is list:
            return dataset_dicts(dataset, cfg=cfg)
        index = index_of(dataset)
        if index.size is None or not index.classes:
            raise UserError(
                f"{key} must be a dataset of known length that lists `classes`. {ITEMS}"
            )
        return dataset

    @classmethod
    def join_datasets(cls, parts: list[DatasetLike]) -> DatasetLike:
        joined: Any = super().join_datasets(parts)
        indexes = list(map(index_of, parts))
        tables = [index.fact("category_ids", {}) for index in indexes]
        pairs = {pair for table in tables for pair in table.items()}
        ids = dict(pairs)
        agree = len(pairs) == len(set(ids.values()))
        joined.category_ids = ids if all(tables) and agree else {}
        joined.unmasked = max(index.fact("unmasked", "") for index in indexes)
        if len({tuple(index.fact("keypoint_names", ())) for index in indexes}) > 1:
            joined.keypoint_names = []
        return joined

    def checked(self, dataset: DatasetLike, key: str) -> DatasetLike:
        index = index_of(dataset)
        learns = self.learns or ()
        label_sets = index.column("label_sets")
        used = set(index.classes) if label_sets is None else set().union(*label_sets)
        if not used:
            raise UserError(f"{key} has no boxes, so it serves only for `toolkit predict`.")
        # Data without any mask or keypoint can still be scored by its boxes.
        unmasked = index.fact("unmasked")
        names = list(index.fact("keypoint_names", ()))
        if "masks" in learns and unmasked and (key == _TRAIN or index.fact("has_masks")):
            raise UserError(f"MODEL learns masks, but {key} has an object without one: {unmasked}.")
        known = self.info.get("keypoint_names", [])
        # Keypoints that are only numbered need only be as many.
        agree = len(names) == len(known) if "0" in names + known else names == known
        if "keypoints" in learns and names and not agree:
            raise UserError(f"{key} must have the model's keypoints, in their order: {known}.")
        # A class that the dataset lists but has no box of may be unknown to the model.
        return align(dataset, self.classes, key, keep_unknown=used <= set(self.classes))

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: DatasetLike) -> Info:
        """Collect the facts about the training data that checkpoints store.

        Args:
            cfg: the run's config.
            dataset: the training dataset.

        Returns:
            A dict of `classes`, `num_classes`, `category_ids`, `keypoint_names`, `keypoint_flip`,
            the fields of `ImageSpec` that say how pixels are read, and `shorter_side`, which is the
            median of the images' shorter sides in pixels, at most 800.
        """
        _check_size(cfg)
        index = index_of(dataset)
        sides = torch.as_tensor(index.fact("shorter_sides", _LARGEST_AUTO_SIDE))
        spec = describe_images(cfg, dataset, {"image_size": (1, 1), "in_channels": 3}).to_info()
        return {
            "classes": index.classes,
            "num_classes": len(index.classes),
            "category_ids": category_ids(dataset, index.classes),
            "shorter_side": min(int(sides.median()), _LARGEST_AUTO_SIDE),
            **{name: list(index.fact(name, ())) for name in ("keypoint_names", "keypoint_flip")},
            **{name: spec[name] for name in _DECODING if name in spec},
        }

    def build_train_loader(self, dataset: DatasetLike, plan: BatchPlan) -> TrainLoader:
        dataset = self.checked(dataset, _TRAIN)
        augment = Augmentations(self.cfg, self.flip_order)
        samples = TrainingSamples(
            dataset, self.spec, len(self.classes), [self.limits], _TRAIN, augment, self.learns
        )
        return MapLoader(samples, plan, self.build_sampler(dataset))

    def build_eval_loader(self, dataset: DatasetLike, plan: BatchPlan) -> Iterable[Batch]:
        samples = EvaluationSamples(
            dataset, self.spec, len(self.classes), self.test_limits, "The evaluation data"
        )
        return eval_batches(samples, plan)

    # Training

    def adapt_checkpoint(self, state: State) -> State:
        old = state["info"].get("classes") if is_toolkit_checkpoint(state) else None
        source = self.cfg.MODEL.WEIGHTS
        parts = {
            key: for_classes(state[key], self.model, old, self.classes, f"{source} ({key})")
            for key in ("model", "ema", "state_dict")
            if key in state
        }
        if parts:
            return state | parts
        return for_classes(state, self.model, old, self.classes, source)

    def shortcuts(self) -> list[Shortcut]:
        pooling = FastPooling(self.model)
        return [pooling] if pooling.pools and next(self.parameters()).is_cpu else []

    def hooks(self) -> list[HookBase]:
        return [SharedPadding()]

    def phases(self) -> list[Phase]:
        count = getattr(self.model, "count", None)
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
        losses = self.model(list(map(self._as_input, images)), targets)
        return {name.removeprefix("loss_"): loss for name, loss in losses.items()}

    def _as_input(self, pixels: Tensor) -> Tensor:
        values = pixels if pixels.is_floating_point() else pixels / 255
        return self.laid_out(values[None])[0]

    def draw_batch(self, batch: Batch) -> list[Tensor]:
        """Draw the true objects and their class names on the images of a batch.

        Args:
            batch: a training or evaluation batch.

        Returns:
            One uint8 picture (3, H, W) for each image.
        """
        return [
            draw(image, with_tensors(target), self.classes)
            for image, target in zip(*batch, strict=True)
        ]

    def input_images(self, batch: Batch) -> Tensor:
        """Draw a batch with its objects on one sheet, because its images differ in size.

        Args:
            batch: a training or evaluation batch.

        Returns:
            One picture (1, 3, H, W), with values from 0 to 1.
        """
        return pictures.grid(self.draw_batch(batch), columns=4)[None] / 255

    # Inference

    def default_evaluators(self) -> EvaluatorSpecs:
        return ["coco"]

    def inference(self, batch: Batch) -> list[Objects]:
        """Detect the objects in each image of an evaluation batch.

        Args:
            batch: scaled images, and targets whose `size` is the original (height, width).

        Returns:
            For each image, a dict as `detect` returns it, in the original image's coordinates.
        """
        return [
            self._find([image, *target["views"]], target["size"])
            for image, target in zip(*batch, strict=True)
        ]

    @torch.no_grad()
    def detect(self, image: object) -> Objects:
        """Find the objects in one image. The task must be in eval mode, as `load_task` returns it.

        Args:
            image: an `ImageFile`, a PIL image, an array (H, W, C) or a tensor (C, H, W), of any
                size.

        Returns:
            A dict of CPU tensors, sorted by falling score: `boxes` (N, 4: left, top, right and
            bottom, in the image's pixels), `scores` (N,), `labels` (N,), which index `classes`, and
            from some models `keypoints` (N, K, 3). `masks` is a list of run-length encodings, which
            `pycocotools.mask.decode` turns into pixels.

        Raises:
            UserError: if the image has other bands or another depth than the training images.
        """
        return self.detect_in_pixels(read_pixels(image, self.spec))

    def detect_in_pixels(self, pixels: Tensor) -> Objects:
        """Like `detect`, for an image (C, H, W) that has been read as the task's `spec` says."""
        return self._find([scaled(pixels, limits) for limits in self.test_limits], pixels.shape[1:])

    write_predictions = write_detections

    def exporters(self) -> dict[str, Callable[..., float | None]]:
        return {"onnx": export.write_onnx, "transformers": export.write_transformers}

    def _find(self, sizes: Sequence[Tensor], own_size: Sequence[int]) -> Objects:
        """Run each view alone, so that the result does not depend on the padding of a batch."""
        device = next(self.parameters()).device
        settings = self.cfg.DETECTION
        # Half precision is too coarse for coordinates.
        with torch.autocast(device.type, enabled=False):
            views = [
                rescaled(self._run(pixels.to(device), is_mirrored), pixels.shape[1:], own_size)
                for pixels in sizes
                for is_mirrored in self.mirrored
            ]
            return merge(views, own_size, settings.NMS_THRESHOLD, settings.MAX_DETECTIONS)

    def _run(self, pixels: Tensor, is_mirrored: bool) -> Objects:
        outputs = self.run_model(pixels.flip(2) if is_mirrored else pixels)
        found = {key: value.cpu() for key, value in outputs.items()}
        boxes = found["boxes"]
        _, height, width = pixels.shape
        if "masks" in found:
            found.setdefault("mask_boxes", boxes.new_tensor([0, 0, width, height]).expand_as(boxes))
        if is_mirrored:
            found = turned(found, MIRROR, (height, width))
            if "keypoints" in found:
                found["keypoints"] = swapped(found["keypoints"], self.flip_order)
        return select(found, (boxes[:, 2:] > boxes[:, :2]).all(1))

    def run_model(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the model's own detections on a scaled image (C, H, W), with labels from 0."""
        (outputs,) = self.model([self._as_input(pixels)])
        found = {key: outputs[key] for key in _DETECTED if key in outputs}
        return found | {"labels": found["labels"] - self.first_label}


def _check_size(cfg: CfgNode) -> None:
    if len(cfg.INPUT.SIZE) > 2:
        raise UserError(
            "INPUT.SIZE takes the limits on the shorter and the longer side, such as [800, 1333]. "
            "To train at several sizes, begin INPUT.AUGMENTATIONS with {NAME: RandomShortestSize, "
            f"ARGS: {{min_size: {list(cfg.INPUT.SIZE)}}}}}. To test at several, set "
            "DETECTION.TEST_SIZES."
        )
