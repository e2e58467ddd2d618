"""The base classes of image tasks, with their datasets, preprocessing and loaders."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from toolkit.config import CfgNode
from toolkit.data import (
    BatchPlan,
    DatasetLike,
    ImageFile,
    ImageFiles,
    ImageSpec,
    TrainLoader,
    build_dataset,
    build_image_loader,
    describe_images,
    image_eval_batches,
    index_of,
)
from toolkit.data.images.spec import configured_fields
from toolkit.data.images.transforms.erasing import DualCutout
from toolkit.data.subsets import merged
from toolkit.data.targets import TargetKind
from toolkit.modeling import model_preprocessing
from toolkit.utils import Batch, Info, Registry, Settings, UserError
from toolkit.utils.device import device_of

from .supervised import SupervisedTask
from .task import Task


class ImageTask(Task):
    """The base class of tasks whose batches are `(images, targets)`, with images (N, C, H, W).

    It reads folders, CSV files and registered datasets, and augments and normalises the images as
    the `INPUT` keys say. The preprocessing is kept in `info`, so that a checkpoint alone is enough
    to predict. A subclass sets `self.model` and defines `loss`, as for any `Task`.

    Attributes:
        target_kind: what a CSV file gives for each image: one `class`, `numbers`, or `sets` of
            labels.
    """

    sample_noun = "images"
    target_kind: ClassVar[TargetKind] = "class"

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        # `info` may come from a checkpoint that is now evaluated with other INPUT keys. It is
        # settled first, because another base class may build the model from it.
        self.cfg = cfg
        self.info = dict(info)
        spec = ImageSpec.from_info(self.info | self.configured_preprocessing())
        super().__init__(cfg, self.info | spec.to_info())

    def configured_preprocessing(self) -> Settings:
        """Return the `ImageSpec` fields that the `INPUT` keys set. They override `info`."""
        return configured_fields(self.cfg)

    @cached_property
    def offers_channels_last(self) -> bool:  # type: ignore[override]
        """Whether the task has convolution filters, and `MODEL.CHANNELS_LAST` allows the layout."""
        has_filters = any(tensor.ndim == 4 for tensor in [*self.parameters(), *self.buffers()])
        return has_filters and self.cfg.MODEL.CHANNELS_LAST is not False

    @cached_property
    def spec(self) -> ImageSpec:
        """The preprocessing: the images' size, channels and normalisation."""
        return ImageSpec.from_info(self.info)

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> DatasetLike:
        """Build one entry of `DATASETS`: a registered dataset, a folder of images or a CSV file.

        The arguments are those of `Task.build_dataset`.

        Raises:
            UserError: if the entry names nothing that exists, or its data is empty or invalid.
        """
        return build_dataset(cfg, spec, key, targets=cls.target_kind)

    @classmethod
    def join_datasets(cls, parts: list[DatasetLike]) -> DatasetLike:
        """Join as `Task.join_datasets` does. Parts of one kind keep it, and so its fast path."""
        if len({bool(index_of(part).classes) for part in parts}) > 1:
            raise UserError("DATASETS.TRAIN mixes labelled and unlabelled datasets. List one kind.")
        joined = merged(super().join_datasets(parts), parts)
        if isinstance(joined, ImageFiles):
            joined.examples = [path for part in parts for path in index_of(part).fact("examples")]
        return joined

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: DatasetLike) -> Info:
        """Return the facts of `Task.describe`, and the preprocessing from `describe_images`."""
        spec = describe_images(cfg, dataset, model_preprocessing(cfg.MODEL, cfg.INPUT))
        return super().describe(cfg, dataset) | spec.to_info()

    def checked(self, dataset: DatasetLike, key: str) -> DatasetLike:
        """Like `Task.checked`, but also refuse images that the model cannot be scored on."""
        self._try_examples(dataset)
        index = index_of(dataset)
        if self.info.get("classes") and not index.classes and index.fact("classes") is not None:
            raise UserError(
                f"{key} has no labels to score. Put its images in one subfolder per class; "
                "`toolkit predict` classifies unlabelled images."
            )
        return self._aligned(dataset, key)

    def _try_examples(self, dataset: DatasetLike) -> None:
        """Decode a dataset's example files, to refuse unsuitable bands or depths before training.

        If all files were screened when the dataset was built, it has one example of each kind.
        """
        if isinstance(dataset, ImageFiles):
            for path in dataset.examples:
                self.spec.decode_unless_jpeg(ImageFile(path))

    def loader_options(self) -> Settings:
        """Return more keyword arguments for `build_image_loader` and `image_eval_batches`."""
        return {}

    def build_train_loader(self, dataset: DatasetLike, plan: BatchPlan) -> TrainLoader:
        if dataset is None:
            return super().build_train_loader(dataset, plan)
        # The task's classes may come from a checkpoint, and be in another order than the data's.
        dataset = self.checked(dataset, "DATASETS.TRAIN")
        sampler = self.build_sampler(dataset)
        options = {"channels_last": self.offers_channels_last, **self.loader_options()}
        return build_image_loader(self.cfg, dataset, plan, self.spec, sampler, **options)

    def build_eval_loader(self, dataset: DatasetLike, plan: BatchPlan) -> Iterable[Batch]:
        options = {"channels_last": self.channels_last, **self.loader_options()}
        return image_eval_batches(dataset, plan, self.spec, **options)

    def input_images(self, batch: Batch) -> Tensor | None:
        return self.spec.to_uint8(batch[0][:, : self.spec.in_channels]) / 255

    def example_inputs(self) -> tuple[object, ...] | None:
        device = device_of(self)
        return (torch.zeros(1, self.spec.in_channels, *self.spec.image_size, device=device),)

    def preprocess(self, image: Any) -> Tensor:
        """Turn a path, a PIL image or a C×H×W tensor into the normalised C×H×W of evaluation.

        Raises:
            UserError: if the image is unreadable, or has other bands or another depth than the
                training images.
        """
        return self.spec.preprocess(image)


class ImageModelTask(ImageTask, SupervisedTask):
    """The supervised task for images, whose model has `info["num_classes"]` outputs.

    A subclass describes its targets: `describe` finds them in the data, `loss_targets` encodes them
    for the loss, and `inference` decodes the outputs.
    """

    reports_loss = False
    _dual_cutout: DualCutout | None = None

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        if min(self.spec.image_size) <= cfg.TEST.SHIFT:
            raise UserError(
                f"TEST.SHIFT is {cfg.TEST.SHIFT} pixels, but the images are only "
                f"{min(self.spec.image_size)} high or wide. Lower it; 1 is usual."
            )

    def build(self, registry: Registry, spec: Any, key: str = "", /, **offered: Any) -> Any:
        """Like `Task.build`, but offer evaluators more values.

        Those are the images' `mean` and `std`, the files' `paths`, and vector targets' `names`.
        """
        if "dataset_name" in offered:
            offered.update(
                mean=self.spec.mean, std=self.spec.std, paths=index_of(offered["dataset"]).paths
            )
            if "targets" in self.info:
                offered["names"] = self.info["targets"]
        return super().build(registry, spec, key, **offered)

    def loader_options(self) -> Settings:
        # Only labels can be mixed with their images.
        return {"num_classes": self.info["num_classes"]} if "classes" in self.info else {}

    def build_train_loader(self, dataset: DatasetLike, plan: BatchPlan) -> TrainLoader:
        loader: Any = super().build_train_loader(dataset, plan)
        self._dual_cutout = loader.pipeline.dual_cutout
        if self._dual_cutout and self.target_kind != "class":
            raise UserError("INPUT.AUGMENTATIONS: dual_cutout is for classification. Use cutout.")
        return loader

    def training_outputs(self, batch: Batch) -> Any:
        return self.run_model(batch[0])

    def view_outputs(self, images: Tensor) -> list[tuple[float, Tensor]]:
        """Return the weight and the outputs (N, K) of each view of `TEST.SHIFT` and `TEST.FLIP`."""
        views = [(1.0, images)]
        shift = self.cfg.TEST.SHIFT
        height, width = images.shape[2:]
        if shift:
            padded = functional.pad(images, (shift,) * 4, mode="reflect")
            moved = (padded[..., at : at + height, at : at + width] for at in (0, 2 * shift))
            views = [(0.5, images), *((0.25, self.laid_out(view)) for view in moved)]
        if self.cfg.TEST.FLIP:
            views = [(weight / 2, each) for weight, view in views for each in (view, view.flip(3))]
        return [(weight, self.run_model(view)) for weight, view in views]

    def run_model(self, images: Tensor) -> Tensor:
        """Return the model's outputs (N, K). Raise UserError if they have another shape."""
        logits: Tensor = self.model(images)
        if isinstance(logits, Tensor) and logits.shape[1:] == (self.info["num_classes"],):
            return logits
        found = f"shape {tuple(logits.shape)}" if torch.is_tensor(logits) else type(logits).__name__
        raise UserError(
            f"MODEL must return logits of shape (N, {self.info['num_classes']}), one for each "
            f"class or target, but returned {found}. Let it take the argument num_classes."
        )
