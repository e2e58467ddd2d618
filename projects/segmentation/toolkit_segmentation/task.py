"""The `segmentation` task: the `supervised` task, with a mask as each image's target."""

import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from toolkit.config import CfgNode
from toolkit.data import (
    DATASET_REGISTRY,
    BatchPlan,
    DatasetLike,
    ResidentImages,
    TrainLoader,
    build_image_loader,
    find_folder,
    index_of,
)
from toolkit.evaluation import Evaluator, EvaluatorSpecs, predictions_of
from toolkit.tasks import TASK_REGISTRY, ImageTask, SupervisedTask
from toolkit.utils import Info, PredictionRequest, UserError, pictures
from toolkit.utils.device import device_of

from .evaluators import IGNORE, ImageCount, Overlays, overlay
from .mask_files import plan_files
from .scaling import RandomWindows, Scaling
from .whole_masks import WholeBatch, whole_batches
from .windows import Windows

_LARGE_WINDOW = 512
_ROWS_AT_ONCE = 256


@TASK_REGISTRY.register("segmentation")
class SegmentationTask(ImageTask, SupervisedTask):
    """Trains a model to give each pixel a class.

    A dataset's items are `(image, mask)`, and the dataset lists its `classes`. A mask (H, W) holds
    class indices, and 255 for pixels to ignore. The model maps images (N, C, H, W) to logits (N, K,
    H, W) for K classes.

    Args:
        cfg: the run's config.
        info: the facts about the training data that `describe` returned.
        scale: the factor, up to 16, by which images are resized for the model. Training then uses
            random windows of `INPUT.SIZE`. With 0, each image is instead resized until it just
            covers `INPUT.SIZE`.
        window: the longest side, in pixels, of what the model receives in evaluation and
            prediction. Larger images are covered by overlapping windows. With 0 the window is
            `INPUT.SIZE`, or at least 512 for a model that has `takes_any_size = True`.
        overlap: the smallest fraction of a window that the next window also covers, up to 0.9.
        score: `whole` scores each mask at its own size, and `centre` scores its centre at
            `INPUT.SIZE`. `auto` means `whole`.

    Raises:
        UserError: if an argument is out of range, `scale` is combined with `score: centre`, or the
            loss has an `ignore_index` other than 255.
    """

    def __init__(
        self,
        cfg: CfgNode,
        info: Info,
        scale: float = 0.0,
        window: int = 0,
        overlap: float = 0.25,
        score: Literal["auto", "whole", "centre"] = "auto",
    ) -> None:
        super().__init__(cfg, info)
        if getattr(self.criterion, "ignore_index", IGNORE) != IGNORE:
            raise UserError(f"Masks mark ignored pixels with {IGNORE}. Set LOSS.ARGS.ignore_index.")
        if not (0 <= scale <= 16 and window >= 0 and 0 <= overlap <= 0.9):
            raise UserError(
                "In TASK.ARGS, scale must be from 0 to 16, window at least 0, and overlap from 0 "
                f"to 0.9; they are {scale}, {window} and {overlap}."
            )
        if scale and score == "centre":
            raise UserError("TASK.ARGS.score centre does not follow TASK.ARGS.scale. Remove one.")
        self.scaling = Scaling(self.spec, scale, self.info["num_classes"])
        self.window = window
        self.overlap = overlap
        self.score = score

    # Data

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> DatasetLike:
        """Build one entry of `DATASETS`, in which a folder's path stands for `mask_folders`.

        Raises:
            UserError: if the dataset has no masks.
        """
        path = Path(spec.NAME).expanduser()
        if spec.NAME not in DATASET_REGISTRY and find_folder(path.parent, path.name).is_dir():
            spec = CfgNode({"NAME": "mask_folders", "ARGS": {**spec.ARGS, "root": str(path)}})
        dataset = super().build_dataset(cfg, spec, key)
        index = index_of(dataset)
        if not index.classes or (index.size and isinstance(dataset[0][1], int)):
            raise UserError(f"{key} needs (image, mask) items and `classes`, as mask_folders has.")
        return dataset

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: DatasetLike) -> Info:
        """Collect the facts about the training data that checkpoints store.

        Args:
            cfg: the run's config.
            dataset: the training dataset.

        Returns:
            The facts of any supervised image task. If the mask files use other values than the
            class indices, `mask_values` lists them, so that predicted masks can use them too.
        """
        index = index_of(dataset)
        by_label = {label: value for value, label in index.fact("labels_by_value", {}).items()}
        values = [by_label.get(label, -1) for label in range(len(index.classes))]
        is_own = values != list(range(len(values))) and all(0 <= value < 2**16 for value in values)
        return super().describe(cfg, dataset) | ({"mask_values": values} if is_own else {})

    def build_train_loader(self, dataset: DatasetLike, plan: BatchPlan) -> TrainLoader:
        if not self.scaling.scale:
            return super().build_train_loader(dataset, plan)
        if isinstance(dataset, IterableDataset):
            raise UserError("TASK.ARGS.scale cannot cut windows from a stream. Remove it.")
        windows = RandomWindows(self.checked(dataset, "DATASETS.TRAIN"), self.scaling)
        spec = self.spec.after_decoding()
        sampler = self.build_sampler(dataset)
        return build_image_loader(self.cfg, windows, plan, spec, sampler, **self.loader_options())

    # Evaluation

    def build_eval_loader(self, dataset: DatasetLike, plan: BatchPlan) -> Iterable[Any]:
        if self.score == "centre" or self._has_the_models_size(dataset):
            return super().build_eval_loader(dataset, plan)
        return whole_batches(dataset, plan, self.scaling, self._windows(plan.test_batch_size))

    def _has_the_models_size(self, dataset: DatasetLike) -> bool:
        """Whether the standard, faster loader would deliver every pixel unchanged."""
        return (
            type(dataset) is ResidentImages
            and dataset.images.shape[2:] == self.spec.image_size
            and self.spec.crop_fraction == 1
            and self.scaling.scale in (0, 1)
            and not self.window
        )

    def _windows(self, batch_size: int) -> Windows:
        """Set up the windows. One pass takes the pixels of `batch_size` images of `INPUT.SIZE`."""
        height, width = self.spec.image_size
        pixels = batch_size * height * width
        is_fixed = False
        if self.window:
            height = width = self.window
        elif getattr(self.model, "takes_any_size", False):
            height, width = max(height, _LARGE_WINDOW), max(width, _LARGE_WINDOW)
        else:
            is_fixed = True
        count = self.scaling.num_classes
        return Windows(
            self._run_model, count, device_of(self), (height, width), is_fixed, self.overlap, pixels
        )

    def _run_model(self, images: Tensor) -> Tensor:
        images = self.laid_out(self.spec.normalize(images))
        unlabelled = torch.full_like(images[:, 0], IGNORE, dtype=torch.long)
        logits: Tensor = predictions_of(super().inference((images, unlabelled)))
        if logits.ndim != 4 or logits.shape[1] != self.scaling.num_classes:
            raise UserError(
                f"The model must return logits (N, {self.scaling.num_classes}, H, W), with one "
                f"channel for each class, but it returned the shape {tuple(logits.shape)}."
            )
        return logits

    def inference(self, batch: object) -> Any:
        return batch.logits() if isinstance(batch, WholeBatch) else super().inference(batch)

    def default_evaluators(self) -> EvaluatorSpecs:
        return ["mean_iou"]

    def build_evaluators(
        self, name: str, dataset: DatasetLike, output_dir: Path | None
    ) -> list[Evaluator]:
        *configured, mean_loss = super().build_evaluators(name, dataset, output_dir)
        return [*configured, ImageCount(), mean_loss, Overlays(name, self.spec, output_dir)]

    # Prediction

    def segment(self, image: object) -> Tensor:
        """Predict the class of every pixel of one image, at the image's own size.

        Args:
            image: a path, a PIL image, or a tensor (C, H, W) that is not yet normalised.

        Returns:
            An int64 tensor (H, W) of class indices, on the CPU.

        Raises:
            UserError: if the file cannot be read, or the model does not return one logit per class
                for each pixel.
        """
        whole = self.scaling.whole(image)
        return self._windows(8).segment(whole.scaled, whole.size).long()

    def write_predictions(self, request: PredictionRequest) -> None:
        """Write a grey PNG of class values for each image, and with `draw`, an overlay."""
        request.refuse_all_but("draw")
        jobs = plan_files(request)
        windows = self._windows(request.batch_size)
        classes = self.info["classes"]
        values = self.info.get("mask_values", range(len(classes)))
        stored = np.array(values, np.min_scalar_type(max(values)))
        request.batch_size = 1  # The images may be large, and their windows are batched instead.
        for (((_, files), whole),) in request.batches(jobs, lambda job: self.scaling.whole(job[0])):
            mask = windows.segment(whole.scaled, whole.size)
            pictures.write_png(files[0], Image.fromarray(stored[mask.numpy()]))
            if request.draw:
                strips = whole.image[0].split(_ROWS_AT_ONCE, 1), mask.split(_ROWS_AT_ONCE)
                pictures.write_png(files[1], torch.cat(list(map(overlay, *strips)), dim=1))
        if request.done:
            pairs = zip(values, classes, strict=True)
            legend = textwrap.shorten(", ".join(f"{value} {name}" for value, name in pairs), 200)
            print(f"Wrote {request.done} mask(s) to {request.output}. Their values: {legend}")
